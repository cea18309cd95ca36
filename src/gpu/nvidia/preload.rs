//! Loads NVML so that it starts sooner.
//!
//! `nvmlInit` clears 13 MiB of static tables, at the cost of a page fault for every 4 KiB. Huge pages
//! save most of those, and other processors take the rest while NVML is still loading libcuda.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_int, c_void};
use std::mem::MaybeUninit;
use std::ops::Range;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

use libloading::Library;

const NAME: &str = "libnvidia-ml.so.1";
const PAGE: usize = 4096;
const HUGE_PAGE: usize = 2 << 20;
/// What one thread faults in.
const PART: usize = 2 * HUGE_PAGE;
/// Larger tables are not the ones that were measured, and may never be used.
const MOST_PARTS: usize = 4;
/// Too small to be given a huge page.
const STACK: usize = 256 << 10;

/// A failure here shows again when NVML is opened, and is reported there.
pub fn nvml() {
    // SAFETY: loading runs the library's initialisers, as opening it would.
    let Ok(library) = (unsafe { Library::new(NAME) }) else { return };
    // The threads below rely on it staying.
    std::mem::forget(library);
    let mut tables: Range<usize> = 0..0;
    // SAFETY: the callback has the type that is asked for, and its data is a `Range<usize>`.
    unsafe { libc::dl_iterate_phdr(Some(find_tables), (&raw mut tables).cast()) };
    let aligned = tables.start.next_multiple_of(HUGE_PAGE);
    if aligned >= tables.end {
        return;
    }
    // SAFETY: the range is mapped, and the advice changes no content.
    unsafe { libc::madvise(aligned as *mut c_void, tables.end - aligned, libc::MADV_HUGEPAGE) };
    for start in (aligned..tables.end).step_by(PART).take(MOST_PARTS) {
        fault_in_meanwhile(if start == aligned { tables.start } else { start }..(start + PART).min(tables.end));
    }
}

/// A thread of Rust's own would not begin until libcuda is loaded, since it registers a destructor under the
/// loader's lock.
fn fault_in_meanwhile(part: Range<usize>) {
    let (mut attributes, mut thread) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: the attributes are initialised before they are used, and the thread's range is never freed.
    unsafe {
        libc::pthread_attr_init(attributes.as_mut_ptr());
        libc::pthread_attr_setstacksize(attributes.as_mut_ptr(), STACK);
        libc::pthread_attr_setdetachstate(attributes.as_mut_ptr(), libc::PTHREAD_CREATE_DETACHED);
        libc::pthread_create(thread.as_mut_ptr(), attributes.as_ptr(), fault_in, Box::into_raw(Box::new(part)).cast());
        libc::pthread_attr_destroy(attributes.as_mut_ptr());
    }
}

/// `MADV_POPULATE_WRITE` would do it too, but holds a lock that the loading of libcuda needs.
extern "C" fn fault_in(part: *mut c_void) -> *mut c_void {
    // SAFETY: this is the range that `fault_in_meanwhile` has passed.
    for address in unsafe { part.cast::<Range<usize>>().read() }.step_by(PAGE) {
        // SAFETY: the byte is writable and stays mapped. The exchange leaves any value as it is, whatever NVML does.
        let _ = unsafe { AtomicU8::from_ptr(address as *mut u8) }.compare_exchange(0, 0, Relaxed, Relaxed);
    }
    std::ptr::null_mut()
}

extern "C" fn find_tables(object: *mut libc::dl_phdr_info, _size: usize, tables: *mut c_void) -> c_int {
    // SAFETY: the loader passes a loaded object's name and headers, and our own data.
    unsafe {
        let object = &*object;
        if object.dlpi_name.is_null() || !CStr::from_ptr(object.dlpi_name).to_bytes().ends_with(NAME.as_bytes()) {
            return 0;
        }
        let headers = std::slice::from_raw_parts(object.dlpi_phdr, object.dlpi_phnum.into());
        let writable =
            headers.iter().filter(|header| header.p_type == libc::PT_LOAD && header.p_flags & libc::PF_W != 0);
        if let Some(segment) = writable.max_by_key(|segment| segment.p_memsz - segment.p_filesz) {
            // What lies beyond the file's part starts as zeroes.
            let base = (object.dlpi_addr + segment.p_vaddr) as usize;
            *tables.cast() = (base + segment.p_filesz as usize).next_multiple_of(PAGE)..base + segment.p_memsz as usize;
        }
    }
    1
}
