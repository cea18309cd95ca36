//! The NVML calls that nvml-wrapper makes only in their newest form, or too strictly.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_uint};

use nvml_wrapper::Device;
use nvml_wrapper::error::{NvmlError, nvml_sym, nvml_try};
use nvml_wrapper_sys::bindings::{
    nvmlDevice_t, nvmlMemory_t, nvmlProcessInfo_v1_t, nvmlProcessInfo_v2_t, nvmlReturn_t,
};

use crate::gpu::Memory;
use crate::units::Mib;

type Nvml<T> = Result<T, NvmlError>;
type ListCall<T> = Result<unsafe extern "C" fn(nvmlDevice_t, *mut c_uint, *mut T) -> nvmlReturn_t, libloading::Error>;

fn is_missing(error: &NvmlError) -> bool {
    matches!(error, NvmlError::FailedToLoadSymbol(_) | NvmlError::FunctionNotFound)
}

/// After `shut_down`, without loading the library anew.
pub fn init_again(nvml: &nvml_wrapper::Nvml) -> Nvml<()> {
    // SAFETY: it takes no argument, and counts its calls.
    nvml_try(unsafe { nvml_sym(nvml.lib().nvmlInit_v2.as_ref())?() })
}

/// No handle that was got before may be used afterwards.
pub fn shut_down(nvml: &nvml_wrapper::Nvml) -> Nvml<()> {
    // SAFETY: it takes no argument, and our caller has dropped its handles.
    nvml_try(unsafe { nvml_sym(nvml.lib().nvmlShutdown.as_ref())?() })
}

/// Also where the name is not UTF-8, as WSL2 has returned.
pub fn name(device: &Device<'_>) -> Option<String> {
    let call = device.nvml().lib().nvmlDeviceGetName.as_ref().ok()?;
    let mut buffer = [0_u8; 96];
    // SAFETY: the handle is live and the length is the buffer's.
    nvml_try(unsafe { call(device.handle(), buffer.as_mut_ptr().cast(), buffer.len() as c_uint) }).ok()?;
    Some(CStr::from_bytes_until_nul(&buffer).ok()?.to_string_lossy().into_owned())
}

pub fn memory(device: &Device<'_>) -> Nvml<Memory> {
    let (total, reserved, free) = match device.memory_info() {
        Ok(info) => (info.total, Some(info.reserved), info.free),
        Err(error) if is_missing(&error) || matches!(error, NvmlError::NotSupported) => {
            let call = nvml_sym(device.nvml().lib().nvmlDeviceGetMemoryInfo.as_ref())?;
            let mut info = nvmlMemory_t { total: 0, free: 0, used: 0 };
            // SAFETY: the handle is live and `info` is the struct that this call fills in.
            nvml_try(unsafe { call(device.handle(), &mut info) })?;
            (info.total, None, info.free)
        }
        Err(error) => return Err(error),
    };
    Ok(Memory {
        total: Mib::from_bytes(total),
        reserved: reserved.map(Mib::from_bytes),
        free: Mib::from_bytes(free),
        ..Memory::default()
    })
}

/// The GPU instance that a MIG slice is part of.
pub fn gpu_instance(slice: &Device<'_>) -> Option<u32> {
    let (call, mut id) = (slice.nvml().lib().nvmlDeviceGetGpuInstanceId.as_ref().ok()?, 0);
    // SAFETY: the handle is live and `id` is the integer that this call fills in.
    nvml_try(unsafe { call(slice.handle(), &mut id) }).ok().map(|()| id)
}

#[derive(Clone, Copy)]
pub enum List {
    Compute,
    Graphics,
    MpsClients,
}

/// Each process's PID and memory.
///
/// The `_v3` calls add nothing that we use, and from driver 535.43 to 535.86 their entries were larger.
pub fn processes(device: &Device<'_>, list: List) -> Nvml<Vec<(u32, Option<Mib>)>> {
    let lib = device.nvml().lib();
    let (newer, oldest) = match list {
        List::Compute => (&lib.nvmlDeviceGetComputeRunningProcesses_v2, &lib.nvmlDeviceGetComputeRunningProcesses),
        List::Graphics => (&lib.nvmlDeviceGetGraphicsRunningProcesses_v2, &lib.nvmlDeviceGetGraphicsRunningProcesses),
        List::MpsClients => {
            (&lib.nvmlDeviceGetMPSComputeRunningProcesses_v2, &lib.nvmlDeviceGetMPSComputeRunningProcesses)
        }
    };
    let entry = |pid: u32, bytes: u64| (pid, (bytes != u64::MAX).then(|| Mib::from_bytes(bytes)));
    let blank = nvmlProcessInfo_v2_t { pid: 0, usedGpuMemory: 0, gpuInstanceId: 0, computeInstanceId: 0 };
    match fill(device, newer, blank) {
        Err(error) if is_missing(&error) => {
            let listed = fill(device, oldest, nvmlProcessInfo_v1_t { pid: 0, usedGpuMemory: 0 })?;
            Ok(listed.iter().map(|info| entry(info.pid, info.usedGpuMemory)).collect())
        }
        listed => Ok(listed?.iter().map(|info| entry(info.pid, info.usedGpuMemory)).collect()),
    }
}

/// One call in the usual case, where nvml-wrapper makes two and fails if a process arrives between them.
fn fill<T: Copy>(device: &Device<'_>, call: &ListCall<T>, blank: T) -> Nvml<Vec<T>> {
    let call = nvml_sym(call.as_ref())?;
    let mut room: c_uint = 64;
    loop {
        let mut entries = vec![blank; room as usize];
        let mut count = room;
        // SAFETY: the handle is live and `entries` has room for `count` entries of the call's type.
        match nvml_try(unsafe { call(device.handle(), &mut count, entries.as_mut_ptr()) }) {
            Err(NvmlError::InsufficientSize(_)) if room < 1 << 16 => room *= 4,
            outcome => {
                entries.truncate(count as usize);
                return outcome.map(|()| entries);
            }
        }
    }
}
