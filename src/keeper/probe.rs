//! Questions that only CUDA can answer, asked in a short-lived helper.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::client::no_answer;
use super::cuda::{Cuda, GENERAL_REMEDY};
use crate::error::Result;
use crate::gpu::nvidia::nvml::Driver;
use crate::gpu::visible::{CudaView, MASK, ORDER};
use crate::grant::Uuid;
use crate::sys::channel::Reply;
use crate::sys::helper;
use crate::sys::signals::Signals;
use crate::sys::startup::set_variable;
use crate::units::{Mib, Moment};

pub(super) type Answer<T> = std::result::Result<T, String>;

fn ask<T: Serialize + DeserializeOwned>(
    signals: &Signals,
    until: Moment,
    on_slow: &dyn Fn(),
    question: impl FnOnce() -> Answer<T>,
) -> Result<Answer<T>> {
    match helper::start_asking(question)?.channel.receive_slowly(signals, until, on_slow)? {
        Reply::Got(answer) => Ok(answer),
        Reply::Late => Err(no_answer()),
        Reply::Gone(ending) => Ok(Err(format!("the helper that asks libcuda {ending}"))),
    }
}

fn devices() -> CudaView {
    Cuda::open().and_then(|cuda| cuda.devices()).map_err(|failure| failure.to_string())
}

/// What the plain command would see.
pub fn inherited_view(signals: &Signals, until: Moment, on_slow: &dyn Fn()) -> Result<CudaView> {
    ask(signals, until, on_slow, devices)
}

/// What a job's indices refer to.
pub fn pci_view(signals: &Signals, until: Moment) -> Result<CudaView> {
    ask(signals, until, &|| {}, || {
        set_variable(MASK, None);
        set_variable(ORDER, Some("PCI_BUS_ID"));
        devices()
    })
}

/// No snapshot has this, since other launches have no use for it.
pub fn too_old_for_mps(signals: &Signals, until: Moment) -> Result<Vec<Uuid>> {
    let old =
        |driver: Driver| driver.units.iter().filter(|it| it.is_too_old_for_mps()).map(|it| it.uuid.clone()).collect();
    Ok(ask(signals, until, &|| {}, || Ok(Driver::open().map(old).unwrap_or_default()))?.unwrap_or_default())
}

/// What the driver does when a program starts CUDA.
#[derive(Serialize, Deserialize)]
pub enum Start {
    Sees(usize),
    /// It fails for the moment, because of other programs.
    Contended(String),
    /// It fails for every program.
    Broken {
        cause: String,
        remedy: String,
    },
}

/// Starts CUDA on all devices. The answer is an error if the driver cannot be reached.
pub fn start(signals: &Signals, until: Moment) -> Result<Answer<Start>> {
    ask(signals, until, &|| {}, || {
        set_variable(MASK, None);
        let broken = |cause: String, remedy: &str| Start::Broken { cause, remedy: remedy.to_owned() };
        Ok(match Cuda::open().and_then(|cuda| cuda.devices()) {
            Ok(devices) if devices.is_empty() => broken("CUDA sees no device".to_owned(), GENERAL_REMEDY),
            Ok(devices) => Start::Sees(devices.len()),
            Err(failure) if failure.is_contention() => Start::Contended(failure.to_string()),
            Err(failure) => broken(failure.to_string(), failure.remedy().ok_or_else(|| failure.to_string())?),
        })
    })
}

/// Makes a context on `gpu`. Returns NVML's free memory before that, then CUDA's and NVML's with it.
pub fn free_memory(gpu: &Uuid, signals: &Signals, until: Moment) -> Result<Answer<[Mib; 3]>> {
    ask(signals, until, &|| {}, || {
        set_variable(MASK, Some(&gpu.0));
        let driver = Driver::open().map_err(|failure| crate::error::Error::from(failure).message)?;
        let unit = driver.unit(gpu).ok_or("the GPU is gone")?;
        let nvml_free = || unit.memory().map(|memory| memory.free).map_err(|fault| format!("the GPU {fault}"));
        let before = nvml_free()?;
        let cuda_free = Cuda::open().and_then(|cuda| cuda.create_context(0).and_then(|()| cuda.free_memory()));
        Ok([before, cuda_free.map_err(|failure| failure.to_string())?, nvml_free()?])
    })
}

/// Checks that a process with `variables` can allocate on `gpu`, but not all of `cap` on top of its context.
pub fn exceed_cap(
    gpu: &Uuid,
    cap: Mib,
    variables: &[(&str, String)],
    signals: &Signals,
    until: Moment,
) -> Result<Answer<()>> {
    ask(signals, until, &|| {}, || {
        set_variable(MASK, Some(&gpu.0));
        variables.iter().for_each(|(name, value)| set_variable(name, Some(value)));
        let cuda = Cuda::open().map_err(|failure| failure.to_string())?;
        cuda.create_context(0).and_then(|()| cuda.allocate(0, Mib(2))).map_err(|failure| failure.to_string())?;
        match cuda.allocate(0, cap) {
            Err(failure) if failure.is_contention() && cuda.free_memory().is_ok_and(|free| free < cap) => Ok(()),
            Err(failure) => Err(failure.to_string()),
            Ok(_) => Err("CUDA granted more than the cap".to_owned()),
        }
    })
}
