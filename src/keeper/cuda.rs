//! The few calls of CUDA's driver API that gpurun makes. For helper processes only.
//!
//! The types are cudarc's, but not the loader. That one prefers `libcuda.so`, which may be the
//! toolkit's stub, panics on a missing symbol, and turns an error code that is newer than the crate
//! into undefined behaviour.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::fmt;
use std::ptr::{null, null_mut};

use cudarc::driver::sys::{
    CUcontext, CUdevice, CUdevice_attribute, CUfunction, CUmemAllocationProp, CUmemAllocationType,
    CUmemGenericAllocationHandle, CUmemLocationType, CUmodule, CUresult, CUstream, CUuuid,
};
use libloading::Library;

use crate::units::Mib;

/// Spins one thread for 10 ms. The driver compiles it, so no toolkit is needed.
const WARM_KERNEL: &CStr = c"
.version 5.0
.target sm_50
.address_size 64
.visible .entry gpurun_keep_warm()
{
    .reg .u64 %now, %end;
    .reg .pred %early;
    mov.u64 %end, %globaltimer;
    add.u64 %end, %end, 10000000;
spin:
    mov.u64 %now, %globaltimer;
    setp.lt.u64 %early, %now, %end;
    @%early bra spin;
    ret;
}
";

#[derive(Debug)]
pub struct Failure {
    code: Option<c_uint>,
    text: String,
}

impl Failure {
    fn is(&self, known: CUresult) -> bool {
        self.code == Some(known as c_uint)
    }

    /// Another process has the memory or, in exclusive-process mode, the device.
    pub fn is_contention(&self) -> bool {
        self.is(CUresult::CUDA_ERROR_OUT_OF_MEMORY) || self.is(CUresult::CUDA_ERROR_DEVICE_UNAVAILABLE)
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

type Outcome<T> = Result<T, Failure>;

/// Calls a function of libcuda, given with its parameters' types.
macro_rules! call {
    ($cuda:expr, $name:ident($($argument:expr => $type:ty),*)) => {{
        // SAFETY: the types are those of cuda.h, and every pointer passed is valid for the call.
        let code = unsafe {
            let function = $cuda.library.get::<unsafe extern "C" fn($($type),*) -> c_uint>(concat!(stringify!($name), "\0").as_bytes());
            function.map(|function| function($($argument),*))
        };
        $cuda.check(stringify!($name), code.ok())
    }};
}

pub struct Cuda {
    library: Library,
}

/// Memory that needs no context.
pub struct Chunk {
    handle: CUmemGenericAllocationHandle,
    pub size: Mib,
}

pub struct Kernel(CUfunction);

impl Cuda {
    /// Starts CUDA, but makes no context. Seeing no device is no failure.
    pub fn open() -> Outcome<Self> {
        // SAFETY: loading runs the driver's initialisers, as in any CUDA program.
        let library =
            unsafe { Library::new("libcuda.so.1") }.map_err(|cause| Failure { code: None, text: cause.to_string() })?;
        let cuda = Self { library };
        match call!(cuda, cuInit(0 => c_uint)) {
            Err(failure)
                if !failure.is(CUresult::CUDA_ERROR_NO_DEVICE) && !failure.is(CUresult::CUDA_ERROR_INVALID_DEVICE) =>
            {
                Err(failure)
            }
            _ => Ok(cuda),
        }
    }

    fn check(&self, function: &str, code: Option<c_uint>) -> Outcome<()> {
        match code {
            Some(0) => Ok(()),
            Some(code) => {
                Err(Failure { code: Some(code), text: format!("{function} failed with {}", self.error_name(code)) })
            }
            None => Err(Failure { code, text: format!("libcuda.so.1 has no {function}; the driver is too old") }),
        }
    }

    fn error_name(&self, code: c_uint) -> String {
        let mut name: *const c_char = null();
        // SAFETY: the call leaves `name` null or points it at a static string.
        unsafe {
            if let Ok(function) =
                self.library.get::<unsafe extern "C" fn(c_uint, *mut *const c_char) -> c_uint>(b"cuGetErrorName\0")
            {
                function(code, &mut name);
            }
            if name.is_null() {
                format!("error {code}")
            } else {
                format!("{} ({code})", CStr::from_ptr(name).to_string_lossy())
            }
        }
    }

    /// The digits of each visible device's UUID, in CUDA's order.
    pub fn devices(&self) -> Outcome<Vec<String>> {
        let mut count = 0;
        let _ = call!(self, cuDeviceGetCount(&mut count => *mut c_int));
        let digits = |device: CUdevice| {
            let mut uuid = CUuuid { bytes: [0; 16] };
            // Only the second version tells a MIG slice from its card.
            call!(self, cuDeviceGetUuid_v2(&mut uuid => *mut CUuuid, device => CUdevice))
                .or_else(|_| call!(self, cuDeviceGetUuid(&mut uuid => *mut CUuuid, device => CUdevice)))?;
            Ok(uuid.bytes.iter().map(|byte| format!("{byte:02x}")).collect())
        };
        (0..count).map(digits).collect()
    }

    /// Takes no memory.
    pub fn check_can_allocate(&self) -> Outcome<()> {
        let (mut is_supported, attribute) =
            (0, CUdevice_attribute::CU_DEVICE_ATTRIBUTE_VIRTUAL_ADDRESS_MANAGEMENT_SUPPORTED);
        let _ = call!(self, cuDeviceGetAttribute(&mut is_supported => *mut c_int, attribute => CUdevice_attribute, 0 => CUdevice));
        let text = "this driver or GPU cannot allocate without a context (cuMemCreate)".to_owned();
        if is_supported == 0 { Err(Failure { code: None, text }) } else { Ok(()) }
    }

    /// `size` must be a multiple of 2 MiB.
    pub fn allocate(&self, device: CUdevice, size: Mib) -> Outcome<Chunk> {
        // SAFETY: zero is a valid value of every field, the enums included.
        let mut properties: CUmemAllocationProp = unsafe { std::mem::zeroed() };
        properties.type_ = CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
        properties.location.type_ = CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE;
        properties.location.__bindgen_anon_1.id = device;
        let (mut handle, bytes) = (0, size.bytes() as usize);
        call!(self, cuMemCreate(&mut handle => *mut CUmemGenericAllocationHandle, bytes => usize, &properties => *const CUmemAllocationProp, 0 => u64))?;
        Ok(Chunk { handle, size })
    }

    pub fn release(&self, chunk: Chunk) -> Outcome<()> {
        call!(self, cuMemRelease(chunk.handle => CUmemGenericAllocationHandle))
    }

    /// Makes the device's context, and makes it this thread's.
    pub fn create_context(&self, device: CUdevice) -> Outcome<()> {
        let mut context: CUcontext = null_mut();
        call!(self, cuDevicePrimaryCtxRetain(&mut context => *mut CUcontext, device => CUdevice))?;
        call!(self, cuCtxSetCurrent(context => CUcontext))
    }

    /// Destroys the context that `enter` made. Chunks stay.
    pub fn destroy_context(&self, device: CUdevice) -> Outcome<()> {
        call!(self, cuCtxSetCurrent(null_mut() => CUcontext))?;
        call!(self, cuDevicePrimaryCtxRelease_v2(device => CUdevice))
            .or_else(|_| call!(self, cuDevicePrimaryCtxRelease(device => CUdevice)))
    }

    /// Needs a context.
    pub fn free_memory(&self) -> Outcome<Mib> {
        let (mut free, mut total) = (0, 0);
        call!(self, cuMemGetInfo_v2(&mut free => *mut usize, &mut total => *mut usize))?;
        Ok(Mib::from_bytes(free as u64))
    }

    /// Needs a context, and lasts as long as it.
    pub fn load_warm_kernel(&self) -> Outcome<Kernel> {
        let (mut module, mut function): (CUmodule, CUfunction) = (null_mut(), null_mut());
        call!(self, cuModuleLoadData(&mut module => *mut CUmodule, WARM_KERNEL.as_ptr() => *const c_char))?;
        call!(self, cuModuleGetFunction(&mut function => *mut CUfunction, module => CUmodule, c"gpurun_keep_warm".as_ptr() => *const c_char))?;
        Ok(Kernel(function))
    }

    /// Returns without waiting for the kernel.
    pub fn launch(&self, kernel: &Kernel) -> Outcome<()> {
        type Pointers = *mut *mut c_void;
        call!(self, cuLaunchKernel(kernel.0 => CUfunction, 1 => c_uint, 1 => c_uint, 1 => c_uint, 1 => c_uint, 1 => c_uint, 1 => c_uint,
            0 => c_uint, null_mut() => CUstream, null_mut() => Pointers, null_mut() => Pointers))
    }
}
