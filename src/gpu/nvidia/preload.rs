//! Loads NVML so that it starts sooner.
//!
//! `nvmlInit` clears 13 MiB of static tables, at the cost of a page fault for every 4 KiB. Huge pages
//! save most of those.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_int, c_void};

use libloading::Library;

const NAME: &str = "libnvidia-ml.so.1";

/// Keep the result until NVML has been opened. A failure here shows again there, and is reported there.
pub fn nvml() -> Option<Library> {
    // SAFETY: loading runs the library's initialisers, as opening it would.
    let library = unsafe { Library::new(NAME) }.ok()?;
    // SAFETY: the callback has the type that is asked for, and does not use its data.
    unsafe { libc::dl_iterate_phdr(Some(advise), std::ptr::null_mut()) };
    Some(library)
}

extern "C" fn advise(object: *mut libc::dl_phdr_info, _size: usize, _data: *mut c_void) -> c_int {
    const HUGE_PAGE: usize = 2 << 20;
    // SAFETY: the loader passes a loaded object's name and headers. The advice changes no content.
    unsafe {
        let object = &*object;
        if object.dlpi_name.is_null() || !CStr::from_ptr(object.dlpi_name).to_bytes().ends_with(NAME.as_bytes()) {
            return 0;
        }
        let headers = std::slice::from_raw_parts(object.dlpi_phdr, object.dlpi_phnum.into());
        for segment in headers.iter().filter(|header| header.p_type == libc::PT_LOAD) {
            // What lies beyond the file's part starts as zeroes.
            let base = (object.dlpi_addr + segment.p_vaddr) as usize;
            let start = (base + segment.p_filesz as usize).next_multiple_of(HUGE_PAGE);
            let end = base + segment.p_memsz as usize;
            if start < end {
                libc::madvise(start as *mut c_void, end - start, libc::MADV_HUGEPAGE);
            }
        }
    }
    1
}
