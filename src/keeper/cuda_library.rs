//! Makes cudarc load the driver, `libcuda.so.1`, and nothing else.
//!
//! cudarc has no setting for the library's name. It takes the first of a list that starts with
//! `libcuda.so`, which may be the toolkit's stub, and it panics if none loads.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int, c_void};

use cudarc::driver::sys::culib;
use libloading::Library;

pub const NAME: &str = "libcuda.so.1";

/// After this has succeeded, `culib` returns the driver and cannot panic.
pub fn load() -> Result<(), libloading::Error> {
    // SAFETY: loading runs the driver's initialisers, as in any CUDA program.
    unsafe {
        // This fails with the loader's reason, or else keeps the driver loaded until cudarc has it.
        let _driver = Library::new(NAME)?;
        culib();
    }
    Ok(())
}

/// Takes the place of libc's `dlopen` for the crates in this binary, and changes one name.
#[unsafe(no_mangle)]
unsafe extern "C" fn dlopen(file: *const c_char, flags: c_int) -> *mut c_void {
    type Dlopen = unsafe extern "C" fn(*const c_char, c_int) -> *mut c_void;
    // SAFETY: `file` is null or a C string, as for any `dlopen`, and libc's function has that type.
    unsafe {
        let may_be_stub = !file.is_null() && CStr::from_ptr(file) == c"libcuda.so";
        let file = if may_be_stub { c"libcuda.so.1".as_ptr() } else { file };
        let next: Option<Dlopen> = std::mem::transmute(libc::dlsym(libc::RTLD_NEXT, c"dlopen".as_ptr()));
        next.map_or(std::ptr::null_mut(), |next| next(file, flags))
    }
}

// The linker would export it, because libc has the same name. NVML and libcuda would then call it
// too, and libc would search this binary's paths in place of theirs.
std::arch::global_asm!(".hidden {}", sym dlopen);

#[test]
fn shared_libraries_keep_libcs_dlopen() {
    // SAFETY: the name is a C string.
    let (theirs, libcs) = unsafe {
        (libc::dlsym(libc::RTLD_DEFAULT, c"dlopen".as_ptr()), libc::dlsym(libc::RTLD_NEXT, c"dlopen".as_ptr()))
    };
    assert_eq!(theirs, libcs);
}
