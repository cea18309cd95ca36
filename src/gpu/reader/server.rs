//! The reader's own process: keeps NVML open, takes snapshots, and watches free memory between them.

use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use nix::unistd::alarm;

use super::pace::Pace;
use super::protocol::{ReaderReply, ReaderRequest, Watch};
use crate::gpu::nvidia::nvml::Driver;
use crate::sys::channel::{Channel, Reply};
use crate::sys::helper;
use crate::sys::service::Listener;
use crate::sys::signals::first_ready;
use crate::units::Moment;

const REFRESH: Duration = Duration::from_secs(1);
/// A shared reader outlasts its last client by this much, in which the next waiter takes it over.
const LINGER: Duration = Duration::from_secs(1);
/// Nobody ends a shared reader, so it ends itself after this many seconds stuck in the driver.
const STUCK_SECONDS: u32 = 5;

/// What a reader's process may go on to do.
#[derive(Clone, Copy)]
pub struct Successor {
    /// Called while the client thinks about its first snapshot.
    pub prepare: fn(),
    /// With the client's channel, and NVML still open.
    pub take_over: fn(Channel, &Driver) -> !,
}

struct Client {
    channel: Channel,
    watches: Vec<Watch>,
}

struct Server {
    driver: Driver,
    refreshed: Moment,
    pace: Pace,
    successor: Option<Successor>,
    /// A GPU was last seen to await a reset, which fails while any process has the driver open.
    blocks_reset: bool,
}

/// Serves `first`, and anyone else of our user who calls `listener`.
pub fn serve(first: Channel, listener: Option<Listener>, successor: Option<Successor>) {
    let is_shared = listener.is_some();
    let start_watchdog = || is_shared.then(|| alarm::set(STUCK_SECONDS));
    start_watchdog();
    let driver = match Driver::open() {
        Ok(driver) => driver,
        Err(failure) => return first.send(&ReaderReply::Failed(failure)),
    };
    let blocks_reset = is_shared && driver.awaits_reset();
    let mut server = Server { driver, refreshed: Moment::now(), pace: Pace::default(), successor, blocks_reset };
    let mut clients = Vec::from_iter(server.answer(Client::greet(first)));
    // The rest can wait until a launch has had its snapshot. The first listing is slow, and the next may be urgent.
    successor.inspect(|successor| (successor.prepare)());
    helper::report_signals();
    if is_shared {
        let _ = std::env::set_current_dir("/");
    }
    server.driver.units.iter().for_each(|unit| drop(unit.processes()));
    while is_shared || !clients.is_empty() {
        // A private reader is ended by its client. Some of a shared one's may not look for a long time.
        if is_shared && server.blocks_reset {
            return;
        }
        let until = match clients.iter().any(|client| !client.watches.is_empty()) {
            true => server.pace.next,
            false if clients.is_empty() => Moment::after(LINGER),
            false => Moment::NEVER,
        };
        let sources: Vec<BorrowedFd<'_>> =
            clients.iter().map(|client| client.channel.as_fd()).chain(listener.iter().map(AsFd::as_fd)).collect();
        alarm::cancel();
        let ready = first_ready(&sources, until);
        start_watchdog();
        match ready {
            None if clients.is_empty() => return,
            None => server.poll(&mut clients),
            Some(ready) if ready == clients.len() => {
                clients.extend(listener.as_ref().and_then(Listener::accept).map(Client::greet))
            }
            // To the back, so that a busy client keeps no other waiting.
            Some(ready) => {
                let client = server.answer(clients.remove(ready));
                clients.extend(client)
            }
        }
    }
}

impl Client {
    fn greet(channel: Channel) -> Self {
        channel.send(&ReaderReply::Ready);
        Self { channel, watches: Vec::new() }
    }
}

impl Server {
    /// `None` once the client has gone.
    fn answer(&mut self, mut client: Client) -> Option<Client> {
        self.pace.interrupt();
        loop {
            match client.channel.listen(Moment(0)) {
                Reply::Late => return Some(client),
                Reply::Gone(_) => return None,
                Reply::Got(ReaderRequest::Quit) => helper::exit(),
                Reply::Got(ReaderRequest::HandOver) => (self.successor?.take_over)(client.channel, &self.driver),
                Reply::Got(ReaderRequest::Watch(watches)) => client.watches = watches,
                Reply::Got(ReaderRequest::Snapshot { extras, surroundings }) => {
                    client.watches.clear();
                    if (self.refreshed + REFRESH).has_passed() {
                        self.driver.refresh();
                        self.refreshed = Moment::now();
                    }
                    let snapshot = self.driver.snapshot(extras, surroundings);
                    self.blocks_reset = snapshot.awaits_reset();
                    client.channel.send(&ReaderReply::Snapshot(snapshot, Moment::now()));
                }
            }
        }
    }

    fn poll(&mut self, clients: &mut [Client]) {
        let has_left = |watch: &Watch| {
            let memory =
                self.driver.units.iter().find(|unit| unit.uuid == watch.gpu).and_then(|unit| unit.memory().ok());
            memory.is_none_or(|memory| memory.free < watch.below || memory.free > watch.above)
        };
        self.pace.poll(|| {
            let mut has_changed = false;
            for client in clients.iter_mut().filter(|client| client.watches.iter().any(has_left)) {
                client.watches.clear();
                client.channel.send(&ReaderReply::Changed);
                has_changed = true;
            }
            has_changed
        });
    }
}
