//! The main thread's loop while a guest runs: it waits for the end, a signal or the timeout.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use event_manager::{EventManager, EventOps, EventSet, Events, MutEventSubscriber, SubscriberOps};

use crate::board::Stopper;
use crate::ending::Ending;
use crate::host::signals::Signals;

/// How long threads get to finish after a signal or the timeout.
const GRACE_PERIOD: Duration = Duration::from_secs(2);
const TICK_INTERVAL: Duration = Duration::from_secs(1);
const MAX_POLL_INTERVAL: Duration = Duration::from_millis(50);

/// Takes a signal that would end the run, and returns true if it has dealt with it.
pub type SignalHandler = Box<dyn FnMut(i32) -> bool>;

/// Watches everything outside the guest that can end a run.
pub struct EventLoop {
    events: EventManager<Box<dyn MutEventSubscriber>>,
    signals: Signals,
    stopper: Stopper,
    started: Instant,
    timeout: Option<Duration>,
}

impl EventLoop {
    /// Starts the timeout, and catches signals from now on.
    pub fn new(stopper: Stopper, timeout: Option<Duration>) -> Result<Self> {
        let signals = Signals::catch().context("cannot catch signals")?;
        let mut events = EventManager::<Box<dyn MutEventSubscriber>>::new()
            .context("cannot create the event loop")?;
        let wake_ups = events.add_subscriber(Box::new(WakeUp));
        let mut ops = events.event_ops(wake_ups)?;
        ops.add(Events::new(&signals, EventSet::IN))?;
        ops.add(Events::new(&stopper, EventSet::IN | EventSet::ONE_SHOT))?;
        Ok(Self { events, signals, stopper, started: Instant::now(), timeout })
    }

    /// Waits until the run has been stopped, and says why it was.
    /// Meanwhile, `tick` is called at least once a second.
    pub fn wait_for_ending(
        &mut self,
        mut handler: impl FnMut(i32) -> bool,
        tick: impl Fn(),
    ) -> Result<Ending> {
        loop {
            if let Some(ending) = self.stopper.take_ending() {
                return Ok(ending);
            }
            let remaining = self.timeout.map(|limit| limit.saturating_sub(self.started.elapsed()));
            self.dispatch(remaining.map_or(TICK_INTERVAL, |time| time.min(TICK_INTERVAL)))?;
            tick();
            match self.interruption() {
                Some(Ending::Signal(signal)) if handler(signal) => {}
                Some(ending) => self.stopper.stop(ending),
                None => {}
            }
        }
    }

    /// Waits until `is_done`, which takes as long as the console's reader likes, and returns the
    /// run's final ending. After a grace period, a signal or the timeout cuts the wait short.
    pub fn wind_down(&mut self, mut ending: Ending, is_done: impl Fn() -> bool) -> Result<Ending> {
        let since = Instant::now();
        while !is_done() {
            self.dispatch((since.elapsed() / 4).min(MAX_POLL_INTERVAL))?;
            let is_overdue = since.elapsed() > GRACE_PERIOD;
            match (self.interruption(), &ending) {
                (Some(signal @ Ending::Signal(_)), _) => ending = signal,
                (_, Ending::Signal(_)) if is_overdue => break,
                (Some(timeout), _) if is_overdue => return Ok(timeout),
                _ => {}
            }
        }
        Ok(ending)
    }

    /// Handles the next events, waiting for them for at most `limit`.
    fn dispatch(&mut self, limit: Duration) -> Result<()> {
        let milliseconds = limit.as_nanos().div_ceil(1_000_000).try_into().unwrap_or(i32::MAX);
        self.events.run_with_timeout(milliseconds).context("the event loop failed")?;
        Ok(())
    }

    /// A reason to end that has come from outside the guest.
    fn interruption(&self) -> Option<Ending> {
        let timeout = self.timeout.filter(|&limit| self.started.elapsed() >= limit);
        self.signals.take().map(Ending::Signal).or(timeout.map(Ending::Timeout))
    }
}

/// The subscriber for descriptors that only have to end the wait.
struct WakeUp;

impl MutEventSubscriber for WakeUp {
    fn process(&mut self, _: Events, _: &mut EventOps<'_>) {}

    fn init(&mut self, _: &mut EventOps<'_>) {}
}
