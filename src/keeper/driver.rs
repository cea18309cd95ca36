//! A keeper's NVML. No GPU can be reset while a process has that open, and it cannot be opened for some GPUs alone.
//!
//! So while the settings drain a GPU, it is closed unless the job needs a reading. The routine readings of all keepers
//! then fall into the first seconds of each `PERIOD`, and the rest of it is quiet.

use std::ops::Deref;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use crate::debug::Logged;
use crate::error::Error;
use crate::gpu::nvidia::nvml::Driver;
use crate::settings;
use crate::sys::mutex::locked;
use crate::units::Moment;

pub const PERIOD: Duration = Duration::from_secs(10);
/// It stays open for this long after it was needed, or after the settings were last found to drain nothing.
const LINGER: Duration = Duration::from_secs(2);

static STATE: Mutex<State> = Mutex::new(State { open: None, stays_until: Moment(0) });

struct State {
    open: Option<Arc<OpenDriver>>,
    stays_until: Moment,
}

/// The last to let go of it closes NVML.
pub struct OpenDriver(Driver);

impl OpenDriver {
    fn new() -> Result<Arc<Self>, String> {
        Driver::open().map(|driver| Arc::new(Self(driver))).map_err(|failure| Error::from(failure).message)
    }
}

impl Deref for OpenDriver {
    type Target = Driver;

    fn deref(&self) -> &Driver {
        &self.0
    }
}

impl Drop for OpenDriver {
    fn drop(&mut self) {
        self.0.shut_down();
    }
}

impl State {
    fn keep_open(&mut self, until: Moment) -> Result<Arc<OpenDriver>, String> {
        let driver = self.open.clone().map_or_else(OpenDriver::new, Ok)?;
        self.stays_until = self.stays_until.max(until);
        Ok(Arc::clone(self.open.insert(driver)))
    }
}

/// For a keeper that has been a reader.
pub fn adopt(driver: Driver) {
    locked(&STATE).open = Some(Arc::new(OpenDriver(driver)));
}

/// For a reading that something waits for.
pub fn needed() -> Result<Arc<OpenDriver>, String> {
    locked(&STATE).keep_open(Moment::after(LINGER))
}

/// For a keeper that holds memory, which reads all the time and has CUDA open too.
pub fn for_good() -> Result<&'static Driver, String> {
    locked(&STATE).keep_open(Moment::NEVER).map(|driver| &Box::leak(Box::new(driver)).0)
}

/// For a reading that may be left out, and that was last called for at `last`.
pub fn for_routine(last: Moment) -> Option<Arc<OpenDriver>> {
    let mut state = locked(&STATE);
    if !state.stays_until.has_passed() {
        return state.open.clone();
    } else if settings::read().is_ok_and(|settings| !settings.drain.is_empty() || settings.expect_reset()) {
        let (open, period) = (state.open.take(), |moment: Moment| (moment - Moment(0)).as_secs() / PERIOD.as_secs());
        return (period(last) != period(Moment::now())).then(|| open.or_else(|| OpenDriver::new().logged()))?;
    }
    state.keep_open(Moment::after(LINGER)).logged()
}
