//! Reads NVML. Runs in helper processes only.

use nvml_wrapper::enum_wrappers::device::{ComputeMode, P2pCapabilitiesIndex, P2pStatus, TopologyLevel};
use nvml_wrapper::enums::device::SampleValue;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::structs::device::FieldId;
use nvml_wrapper::sys_exports::field_id::NVML_FI_DEV_GET_GPU_RECOVERY_ACTION;
use nvml_wrapper::{Device, Nvml};
use serde::{Deserialize, Serialize};

use super::raw::{self, List};
use super::{mps, preload};
use crate::error::Error;
use crate::gpu::{Fault, Gpu, Memory, Process, Role, Snapshot};
use crate::grant::Uuid;
use crate::sys::process::in_pid_namespace;
use crate::units::Mib;

/// The first driver known to list a container's processes by their PIDs inside it.
const LISTS_INNER_PIDS: u32 = 580;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum DriverFailure {
    NoLibrary(String),
    NotLoaded,
    Mismatch,
    Denied,
    /// An error that may pass.
    Passing(String),
}

impl From<NvmlError> for DriverFailure {
    fn from(error: NvmlError) -> Self {
        match error {
            NvmlError::LibloadingError(cause) => Self::NoLibrary(cause.to_string()),
            NvmlError::FailedToLoadSymbol(cause) => Self::NoLibrary(cause),
            NvmlError::LibraryNotFound => Self::NoLibrary(error.to_string()),
            NvmlError::DriverNotLoaded => Self::NotLoaded,
            NvmlError::LibRmVersionMismatch => Self::Mismatch,
            NvmlError::NoPermission | NvmlError::OperatingSystem => Self::Denied,
            other => Self::Passing(describe(&other)),
        }
    }
}

impl From<DriverFailure> for Error {
    fn from(failure: DriverFailure) -> Self {
        match failure {
            DriverFailure::NoLibrary(cause) => Error::no_gpu(format!("no NVIDIA driver found: {cause}"))
                .hint("check that nvidia-smi works here; start a container with --gpus all"),
            DriverFailure::NotLoaded => Error::no_gpu("the NVIDIA driver is not loaded")
                .hint("check that nvidia-smi works here, and that LD_LIBRARY_PATH has no `stubs` folder"),
            DriverFailure::Mismatch => Error::no_gpu("NVIDIA driver/library version mismatch")
                .hint("the driver was upgraded while it was running; the machine needs a reboot"),
            DriverFailure::Denied => Error::no_gpu("this process may not use the NVIDIA driver")
                .hint("check the permissions of /dev/nvidia*"),
            DriverFailure::Passing(cause) => {
                Error::no_gpu(format!("the NVIDIA driver keeps failing (NVML: {cause})")).hint(LOST_HINT)
            }
        }
    }
}

pub const LOST_HINT: &str = "see nvidia-smi; a container that has lost its GPUs must be restarted";

fn describe(error: &NvmlError) -> String {
    match error {
        NvmlError::Unknown => "Unknown Error".to_owned(),
        other => other.to_string(),
    }
}

fn fault(error: NvmlError) -> Fault {
    match error {
        NvmlError::GpuLost => Fault::Lost,
        NvmlError::ResetRequired => Fault::NeedsReset,
        NvmlError::NoPermission | NvmlError::OperatingSystem => Fault::Denied,
        other => Fault::Unreadable(describe(&other)),
    }
}

/// The readings that cost enough to be left out when nobody needs them.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Extras {
    pub load: bool,
    pub links: bool,
}

/// One GPU or MIG slice.
pub struct Unit {
    nvml: &'static Nvml,
    device: Result<Device<'static>, Fault>,
    pub uuid: Uuid,
    index: u32,
    slice: Option<u32>,
    name: Option<String>,
}

impl Unit {
    fn new(nvml: &'static Nvml, device: Result<Device<'static>, NvmlError>, index: u32, slice: Option<u32>) -> Self {
        let (device, uuid, name) = match device.and_then(|device| Ok((device.uuid()?, device))) {
            Ok((uuid, device)) => {
                let name = raw::name(&device);
                (Ok(device), Uuid(uuid), name)
            }
            Err(error) => (Err(fault(error)), Uuid::unknown(index), None),
        };
        Self { nvml, device, uuid, index, slice, name }
    }

    pub fn memory(&self) -> Result<Memory, Fault> {
        match raw::memory(self.device.as_ref().map_err(Fault::clone)?) {
            Err(NvmlError::NotSupported) => system_memory().ok_or_else(|| fault(NvmlError::NotSupported)),
            memory => memory.map_err(fault),
        }
    }

    /// Compute, MPS and graphics processes, each once. `None` where the driver will not say.
    pub fn processes(&self) -> Option<Vec<Process>> {
        let device = self.device.as_ref().ok()?;
        let lists = [
            (raw::processes(device, List::Compute).ok()?, Role::Compute),
            (raw::processes(device, List::MpsClients).unwrap_or_default(), Role::Compute),
            (raw::processes(device, List::Graphics).unwrap_or_default(), Role::Graphics),
        ];
        let mut all: Vec<Process> = Vec::new();
        for (listed, role) in lists {
            for (pid, used) in listed {
                match all.iter_mut().find(|known| known.pid == pid) {
                    Some(known) => known.used = known.used.max(used),
                    None => all.push(Process { pid, used, role }),
                }
            }
        }
        Some(all)
    }

    fn read(&self, with_load: bool, has_mps_daemon: bool) -> Gpu {
        let mut gpu = Gpu {
            uuid: self.uuid.clone(),
            index: self.index,
            slice: self.slice,
            name: self.name.clone(),
            fault: None,
            memory: Memory::default(),
            load: None,
            processes: None,
            is_single_process: false,
        };
        gpu.fault = self.fill_in(&mut gpu, with_load, has_mps_daemon).err();
        gpu
    }

    fn fill_in(&self, gpu: &mut Gpu, with_load: bool, has_mps_daemon: bool) -> Result<(), Fault> {
        let device = self.device.as_ref().map_err(Fault::clone)?;
        // A process may allocate or free while it is being listed. The lower of the readings on
        // either side never shows memory as free that the list shows as taken.
        gpu.memory = self.memory()?;
        gpu.processes = self.processes();
        gpu.memory.free = gpu.memory.free.min(self.memory()?.free);
        for process in gpu.processes.iter_mut().flatten().filter(|process| mps::is_server(self.nvml, process.pid)) {
            process.role = Role::MpsServer;
        }
        if with_load {
            gpu.load = device.utilization_rates().ok().map(|rates| rates.gpu);
        }
        match device.compute_mode() {
            Ok(ComputeMode::Prohibited) => return Err(Fault::Prohibited),
            Ok(ComputeMode::Default) | Err(_) => {}
            Ok(_) => gpu.is_single_process = !has_mps_daemon && gpu.listed().iter().all(|p| p.role != Role::MpsServer),
        }
        if awaits_reset(device) { Err(Fault::NeedsReset) } else { Ok(()) }
    }
}

fn awaits_reset(device: &Device<'_>) -> bool {
    let fields = device.field_values_for(&[FieldId(NVML_FI_DEV_GET_GPU_RECOVERY_ACTION)]).unwrap_or_default();
    // nvmlDeviceGpuRecoveryAction_t: 1 is a reset, 2 a reboot, 4 draining and then a reset.
    fields
        .into_iter()
        .flatten()
        .any(|field| matches!(field.value, Ok(SampleValue::U32(1 | 2 | 4) | SampleValue::U64(1 | 2 | 4))))
}

fn system_memory() -> Option<Memory> {
    let text = std::fs::read_to_string("/proc/meminfo").ok()?;
    let field = |key: &str| -> Option<Mib> {
        let kib: u64 = text.lines().find_map(|line| line.strip_prefix(key))?.split_whitespace().next()?.parse().ok()?;
        Some(Mib(kib / 1024))
    };
    Some(Memory {
        total: field("MemTotal:")?,
        reserved: Some(Mib::ZERO),
        free: field("MemAvailable:")?,
        is_unified: true,
    })
}

pub struct Driver {
    nvml: &'static Nvml,
    pub units: Vec<Unit>,
    version: Option<String>,
    pub pids_are_ours: bool,
    links: Vec<Vec<u32>>,
}

impl Driver {
    pub fn open() -> Result<Self, DriverFailure> {
        preload::nvml();
        // Never shut down: the helper's exit does that sooner.
        let nvml: &'static Nvml = Box::leak(Box::new(Nvml::init()?));
        let version = nvml.sys_driver_version().ok();
        let major: Option<u32> = version.as_ref().and_then(|version| version.split('.').next()?.parse().ok());
        let pids_are_ours = !in_pid_namespace() || major >= Some(LISTS_INNER_PIDS);
        let units = (0..nvml.device_count()?).flat_map(|index| units_at(nvml, index)).collect();
        Ok(Self { nvml, units, version, pids_are_ours, links: Vec::new() })
    }

    /// Asks again after GPUs that did not answer, and after MIG slices, which come and go.
    pub fn refresh(&mut self) {
        let mut unsettled: Vec<u32> =
            self.units.iter().filter(|u| u.device.is_err() || u.slice.is_some()).map(|u| u.index).collect();
        unsettled.dedup();
        for index in unsettled {
            let found = units_at(self.nvml, index);
            if found.iter().all(|unit| unit.uuid.is_known()) {
                self.units.retain(|unit| unit.index != index);
                self.units.extend(found);
                self.units.sort_by_key(|unit| (unit.index, unit.slice));
            }
        }
    }

    pub fn snapshot(&mut self, extras: Extras, has_mps_daemon: bool) -> Snapshot {
        let gpus: Vec<Gpu> = self.units.iter().map(|unit| unit.read(extras.load, has_mps_daemon)).collect();
        if extras.links && self.links.len() != self.units.len() {
            self.links = self.units.iter().map(|from| self.units.iter().map(|to| link(from, to)).collect()).collect();
        }
        Snapshot {
            has_mps: has_mps_daemon || gpus.iter().flat_map(Gpu::listed).any(|process| process.role == Role::MpsServer),
            gpus,
            driver: self.version.clone(),
            pids_are_ours: self.pids_are_ours,
            links: if extras.links { self.links.clone() } else { Vec::new() },
        }
    }
}

/// The GPU at `index` or, in MIG mode, its slices.
fn units_at(nvml: &'static Nvml, index: u32) -> Vec<Unit> {
    let mut whole = Unit::new(nvml, nvml.device_by_index(index), index, None);
    let Some(parent) =
        whole.device.as_ref().ok().filter(|device| device.mig_mode().is_ok_and(|mode| mode.current == 1))
    else {
        return vec![whole];
    };
    let slices: Vec<Unit> = (0..parent.mig_device_count().unwrap_or(0))
        .filter_map(|slice| Some(Unit::new(nvml, Ok(parent.mig_device_by_index(slice).ok()?), index, Some(slice))))
        .collect();
    whole.device = Err(Fault::NoSlices);
    if slices.is_empty() { vec![whole] } else { slices }
}

/// One NVLink outweighs any number of PCIe steps within a machine.
fn link(from: &Unit, to: &Unit) -> u32 {
    let (Ok(a), Ok(b), None, None, true) = (&from.device, &to.device, from.slice, to.slice, from.index < to.index)
    else {
        return 0;
    };
    if matches!(a.p2p_status(b, P2pCapabilitiesIndex::NvLink), Ok(P2pStatus::Ok)) {
        return 1000;
    }
    match from.nvml.topology_common_ancestor(a, b) {
        Ok(TopologyLevel::Internal) => 6,
        Ok(TopologyLevel::Single) => 5,
        Ok(TopologyLevel::Multiple) => 4,
        Ok(TopologyLevel::HostBridge) => 3,
        Ok(TopologyLevel::Node) => 2,
        Ok(TopologyLevel::System) | Err(_) => 1,
    }
}
