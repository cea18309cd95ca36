//! Reads NVML. Runs in helper processes only.

use std::sync::Mutex;

use nvml_wrapper::enum_wrappers::device::{ComputeMode, P2pCapabilitiesIndex, P2pStatus, TopologyLevel};
use nvml_wrapper::enums::device::SampleValue;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::structs::device::FieldId;
use nvml_wrapper::sys_exports::field_id::NVML_FI_DEV_GET_GPU_RECOVERY_ACTION;
use nvml_wrapper::{Device, Nvml};
use serde::{Deserialize, Serialize};

use super::kernel::Kernel;
use super::memory::Source;
use super::mps::{self, Daemon};
use super::preload;
use super::raw::{self, List};
use crate::debug::Logged;
use crate::error::Error;
use crate::gpu::{Fault, Gpu, Memory, Process, Role, Snapshot, desktop, major};
use crate::grant::Uuid;
use crate::sys::mutex::locked;
use crate::sys::process::{self, in_pid_namespace};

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

/// What depends on the variables and folders of whoever asks for a snapshot.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Surroundings {
    pub mps_daemon: Option<Daemon>,
    pub needs_minors: bool,
}

/// One GPU or MIG slice.
pub struct Unit {
    nvml: &'static Nvml,
    device: Result<Device<'static>, Fault>,
    pub uuid: Uuid,
    index: u32,
    slice: Option<u32>,
    name: Option<String>,
    source: Source,
    kernel: Kernel,
}

impl Unit {
    fn new(nvml: &'static Nvml, kernel: Kernel, device: Result<Device<'static>, NvmlError>, index: u32) -> Self {
        let (device, uuid, name) = match device.and_then(|device| Ok((device.uuid()?, device))) {
            Ok((uuid, device)) => {
                let name = raw::name(&device);
                (Ok(device), Uuid(uuid), name)
            }
            Err(error) => (Err(fault(error)), Uuid::unknown(index), None),
        };
        let source = device.as_ref().map_or(Source::Own, |it| Source::of(it, name.as_deref().unwrap_or(""), kernel));
        Self { nvml, device, uuid, index, slice: None, name, source, kernel }
    }

    pub fn memory(&self) -> Result<Memory, Fault> {
        self.source.read(self.device.as_ref().map_err(Fault::clone)?).map_err(fault)
    }

    /// In percent. `None` where the driver does not say, as for a MIG slice.
    pub fn load(&self) -> Option<u32> {
        Some(self.device.as_ref().ok()?.utilization_rates().ok()?.gpu)
    }

    /// Before Volta, MPS gives its clients one address space, and cannot end one of them alone.
    pub fn is_too_old_for_mps(&self) -> bool {
        self.device.as_ref().is_ok_and(|device| device.cuda_compute_capability().is_ok_and(|it| it.major < 7))
    }

    /// Compute, MPS and graphics processes, each once. `None` where the driver will not say.
    pub fn processes(&self) -> Option<Vec<Process>> {
        Some(self.listing()?.into_iter().map(|(process, _)| process).collect())
    }

    /// The PIDs of all its processes, of the clients of MPS, and of those that draw.
    pub fn processes_by_kind(&self) -> (Vec<u32>, Vec<u32>, Vec<u32>) {
        let listed = |list: List| self.device.iter().flat_map(move |it| raw::processes(it, list).unwrap_or_default());
        let all = self.processes().into_iter().flatten().map(|it| it.pid).collect();
        (all, listed(List::MpsClients).map(|it| it.0).collect(), listed(List::Graphics).map(|it| it.0).collect())
    }

    /// With each process, whether it is listed as graphics.
    fn listing(&self) -> Option<Vec<(Process, bool)>> {
        let device = self.device.as_ref().ok()?;
        let lists = [
            (raw::processes(device, List::Compute).ok()?, Role::Compute),
            (raw::processes(device, List::MpsClients).unwrap_or_default(), Role::Compute),
            (raw::processes(device, List::Graphics).unwrap_or_default(), Role::Graphics),
        ];
        let mut all: Vec<(Process, bool)> = Vec::new();
        for (listed, role) in lists {
            // Under gVisor all entries have one PID, and only their number tells that a process has come.
            let earlier = all.len();
            for (pid, used) in listed {
                // There the figure is the whole sandbox's. A keeper knows a newcomer by memory that nothing explains.
                let used = used.filter(|_| self.kernel != Kernel::Gvisor);
                let draws = role == Role::Graphics;
                let repeats = if self.kernel == Kernel::Gvisor { earlier } else { all.len() };
                match all[..repeats].iter_mut().find(|(known, _)| known.pid == pid) {
                    Some(known) => (known.0.used, known.1) = (known.0.used.max(used), draws),
                    None => all.push((Process { pid, used, role }, draws)),
                }
            }
        }
        Some(all)
    }

    fn read(&self, with_load: bool, survey: &mut Survey) -> Gpu {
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
        gpu.fault = self.fill_in(&mut gpu, with_load, survey).err();
        gpu
    }

    fn fill_in(&self, gpu: &mut Gpu, with_load: bool, survey: &mut Survey) -> Result<(), Fault> {
        let device = self.device.as_ref().map_err(Fault::clone)?;
        // A process may allocate or free while it is being listed. The lower of the readings on
        // either side never shows memory as free that the list shows as taken.
        gpu.memory = self.memory()?;
        let listing = self.listing();
        gpu.memory.free = gpu.memory.free.min(self.memory()?.free);
        let mode = device.compute_mode().unwrap_or(ComputeMode::Default);
        let is_shared = mode == ComputeMode::Default;
        let settle = |(process, draws)| survey.settle_role(self.nvml, process, draws, is_shared);
        gpu.processes = listing.map(|listing| listing.into_iter().map(settle).collect());
        if with_load || gpu.listed().iter().any(|process| desktop::may_render(process, &survey.desktop)) {
            gpu.load = self.load();
        }
        if awaits_reset(device) {
            return Err(Fault::NeedsReset);
        }
        if mode == ComputeMode::Prohibited {
            return Err(Fault::Prohibited);
        }
        gpu.is_single_process = !is_shared;
        Ok(())
    }
}

/// What one snapshot has found out about the listed processes.
struct Survey {
    pids_are_ours: bool,
    desktop: Vec<u32>,
}

impl Survey {
    /// On a GPU that is not `is_shared`, even a desktop's compute context keeps a job out.
    fn settle_role(&mut self, nvml: &Nvml, mut process: Process, draws: bool, is_shared: bool) -> Process {
        let (pid, name, computes) = (process.pid, process::name(process.pid), process.role == Role::Compute);
        let own_name = name.as_deref().filter(|_| self.pids_are_ours);
        if mps::is_server(nvml, pid, name.as_deref()) {
            process.role = Role::MpsServer;
        } else if (is_shared || !computes) && desktop::includes(&process, own_name, computes && draws) {
            process.role = Role::Graphics;
            self.desktop.push(pid);
        }
        process
    }
}

fn awaits_reset(device: &Device<'_>) -> bool {
    // nvmlDeviceGpuRecoveryAction_t: nothing, draining peer traffic, and recovering the IMEX domain. Every
    // other action so far is some reset or reboot, so a new one is taken for that too.
    const HARMLESS: [u64; 3] = [0, 3, 5];
    let fields = device.field_values_for(&[FieldId(NVML_FI_DEV_GET_GPU_RECOVERY_ACTION)]).unwrap_or_default();
    fields.into_iter().flatten().any(|field| match field.value {
        Ok(SampleValue::U32(action)) => !HARMLESS.contains(&action.into()),
        Ok(SampleValue::U64(action)) => !HARMLESS.contains(&action),
        _ => false,
    })
}

/// The library stays for good. Its lock keeps one thread from starting NVML while another shuts it down.
static LOADED: Mutex<Option<&'static Nvml>> = Mutex::new(None);

/// Dropping one leaves NVML open, since a helper's exit closes it sooner.
pub struct Driver {
    nvml: &'static Nvml,
    pub units: Vec<Unit>,
    version: Option<String>,
    kernel: Kernel,
    pub pids_are_ours: bool,
    links: Vec<Vec<u32>>,
}

impl Driver {
    pub fn open() -> Result<Self, DriverFailure> {
        let mut loaded = locked(&LOADED);
        let nvml = match *loaded {
            Some(nvml) => raw::init_again(nvml).map(|()| nvml)?,
            None => {
                preload::nvml();
                *loaded.insert(Box::leak(Box::new(Nvml::init()?)))
            }
        };
        let version = nvml.sys_driver_version().ok();
        let is_contained = in_pid_namespace();
        let kernel = Kernel::detect(is_contained);
        let pids_are_ours =
            !is_contained || (kernel != Kernel::Gvisor && major(version.as_deref()) >= Some(LISTS_INNER_PIDS));
        let units = (0..nvml.device_count()?).flat_map(|index| units_at(nvml, kernel, index)).collect();
        Ok(Self { nvml, units, version, kernel, pids_are_ours, links: Vec::new() })
    }

    /// Closes the GPUs' devices, unless this process has another `Driver`. Call once.
    pub fn shut_down(&mut self) {
        let _loaded = locked(&LOADED);
        self.units.clear();
        raw::shut_down(self.nvml).logged();
    }

    pub fn unit(&self, gpu: &Uuid) -> Option<&Unit> {
        self.units.iter().find(|unit| unit.uuid == *gpu)
    }

    /// Asks again after GPUs that did not answer, and after MIG slices, which come and go.
    pub fn refresh(&mut self) {
        let mut unsettled: Vec<u32> =
            self.units.iter().filter(|u| u.device.is_err() || u.slice.is_some()).map(|u| u.index).collect();
        unsettled.dedup();
        for index in unsettled {
            let found = units_at(self.nvml, self.kernel, index);
            if found.iter().all(|unit| unit.uuid.is_known()) {
                self.units.retain(|unit| unit.index != index);
                self.units.extend(found);
                self.units.sort_by_key(|unit| (unit.index, unit.slice));
            }
        }
    }

    pub fn snapshot(&mut self, extras: Extras, surroundings: Surroundings) -> Snapshot {
        if extras.links && self.links.len() != self.units.len() {
            self.links = self.units.iter().map(|from| self.units.iter().map(|to| link(from, to)).collect()).collect();
        }
        let links = if extras.links { self.links.clone() } else { Vec::new() };
        Snapshot { links, ..self.read(&self.units, extras.load, surroundings) }
    }

    /// A snapshot that has only one of our units.
    pub fn snapshot_of(&self, unit: &Unit) -> Snapshot {
        self.read(std::slice::from_ref(unit), false, Surroundings::default())
    }

    fn read(
        &self,
        units: &[Unit],
        with_load: bool,
        Surroundings { mps_daemon, needs_minors }: Surroundings,
    ) -> Snapshot {
        let mut survey = Survey { pids_are_ours: self.pids_are_ours, desktop: Vec::new() };
        let mut gpus: Vec<Gpu> = units.iter().map(|unit| unit.read(with_load, &mut survey)).collect();
        let foreign_mps_server = mps_daemon.and_then(|daemon| mps::foreign_server(daemon, &gpus));
        let needs_mps = mps_daemon.is_some() && gpus.iter().any(|gpu| gpu.is_single_process);
        gpus.iter_mut().for_each(|gpu| mps::settle_sharing(gpu, mps_daemon, foreign_mps_server));
        let minor = |unit: &Unit| unit.device.as_ref().ok()?.minor_number().ok();
        Snapshot {
            desktop: survey.desktop,
            has_mps: mps_daemon.is_some(),
            needs_mps,
            foreign_mps_server,
            minors: units.iter().filter(|_| needs_minors).map(minor).collect(),
            gpus,
            driver: self.version.clone(),
            pids_are_ours: self.pids_are_ours,
            links: Vec::new(),
        }
    }
}

/// The GPU at `index` or, in MIG mode, its slices.
fn units_at(nvml: &'static Nvml, kernel: Kernel, index: u32) -> Vec<Unit> {
    let mut whole = Unit::new(nvml, kernel, nvml.device_by_index(index), index);
    let Some(parent) =
        whole.device.as_ref().ok().filter(|device| device.mig_mode().is_ok_and(|mode| mode.current == 1))
    else {
        return vec![whole];
    };
    let handle = |slice: u32| parent.mig_device_by_index(slice).ok();
    let instances: Vec<(u32, Option<u32>)> = (0..parent.mig_device_count().unwrap_or(0))
        .filter_map(|slice| Some((slice, raw::gpu_instance(&handle(slice)?))))
        .collect();
    let unit = |&(slice, instance): &(u32, Option<u32>)| {
        let siblings = instances.iter().filter(|other| other.0 != slice && other.1 == instance);
        let siblings = || siblings.filter_map(|other| handle(other.0)).collect();
        let source = instance.map_or(Source::Own, |id| Source::Instance { id, siblings: siblings() });
        Some(Unit { slice: Some(slice), source, ..Unit::new(nvml, kernel, Ok(handle(slice)?), index) })
    };
    let slices: Vec<Unit> = instances.iter().filter_map(unit).collect();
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
