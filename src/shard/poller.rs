//! How a shard waits for its sockets, its next deadline and other threads.
//!
//! All of them are in one epoll set. While a journal write is in flight, glommio's reactor watches that
//! set along with the write. Otherwise the shard waits on the set itself: one pass through the reactor
//! takes nine system calls, one of which interrupts every other shard, and a third of a small message's
//! time from socket to socket.

use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};
use std::task::{Context, Poll, Wake, Waker};
use std::time::{Duration, Instant};
use std::{future, io, mem};

use glommio::io::{PollState, PollableFd};
use glommio::timer::Timer;
use nix::errno::Errno;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use nix::sys::eventfd::{EfdFlags, EventFd};
use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};

use super::Clock;

const EVENTS_PER_TURN: usize = 1024;
/// The kernel's late word of a timer that glommio has cancelled can send it to sleep with our task ready, as its
/// preemption timer would (see `executor.rs`). A second timer bounds that sleep.
const SECOND_NUDGE: Duration = Duration::from_millis(100);
const LONGEST_WAIT: Duration = Duration::from_secs(24 * 60 * 60);
/// A shard looks for more work this long before it sleeps, which covers a round trip to another shard or
/// to a client that answers at once.
const SPIN: Duration = Duration::from_micros(50);
/// After each spin in vain it sleeps at once for twice as many waits, up to this many.
const MOST_WAITS_WITHOUT_SPIN: u32 = 128;

/// A yield that lasts longer went to a busy neighbour. There is then none for so many times as long.
const LONG_ABSENCE: Duration = Duration::from_micros(500);
const ABSENCE_PAYBACK: u32 = 20;

/// The epoll set's data for each descriptor. A socket's is its key.
const FIRST_LISTENER: u64 = 1 << 32;
const TIMER: u64 = u64::MAX - 1;
const BELL: u64 = u64::MAX;

/// Each change is reported once, so a socket must be used until it has no more to give or take.
pub enum Event {
    Acceptable(usize),
    Socket(SocketEvent),
}

pub struct SocketEvent {
    pub key: u32,
    pub readable: bool,
    pub writable: bool,
    pub closing: bool,
}

pub struct Poller {
    epoll: Epoll,
    /// The same set, as the reactor sees it.
    pollable: PollableFd<RawFd>,
    events: Vec<EpollEvent>,
    event_count: usize,
    bell: Arc<Bell>,
    timer: TimerFd,
    /// When the timer fires, if it has not yet.
    timer_ms: Option<u64>,
    clock: Clock,
    /// None if the shard has no CPU of its own to spin on.
    spin: Option<Backoff>,
    /// The reactor's watch on the epoll set, kept until it reports.
    watch: PollState,
    next_yield: Instant,
}

#[derive(Default)]
struct Backoff {
    length: u32,
    left: u32,
}

/// Ends the shard's wait from any thread. It costs a system call only if the shard sleeps.
struct Bell {
    state: AtomicU8,
    eventfd: EventFd,
    task: Waker,
}

const AWAKE: u8 = 0;
const RUNG: u8 = 1;
const IN_EPOLL: u8 = 2;
const IN_REACTOR: u8 = 3;

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        match self.state.swap(RUNG, Ordering::SeqCst) {
            IN_EPOLL => _ = self.eventfd.write(1),
            IN_REACTOR => self.task.wake_by_ref(),
            _ => {}
        }
    }
}

impl Bell {
    /// False if it has rung since the turn began.
    fn may_sleep(&self, place: u8) -> bool {
        self.state.compare_exchange(AWAKE, place, Ordering::SeqCst, Ordering::SeqCst).is_ok()
    }
}

impl Poller {
    pub async fn new(clock: Clock, may_spin: bool) -> io::Result<Self> {
        let task = future::poll_fn(|context| Poll::Ready(context.waker().clone())).await;
        let (epoll, eventfd) =
            (Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?, EventFd::from_flags(EfdFlags::EFD_CLOEXEC)?);
        let poller = Self {
            pollable: PollableFd::new(epoll.0.as_raw_fd())?,
            epoll,
            events: vec![EpollEvent::empty(); EVENTS_PER_TURN],
            event_count: 0,
            bell: Arc::new(Bell { state: AWAKE.into(), eventfd, task }),
            timer: TimerFd::new(ClockId::CLOCK_BOOTTIME, TimerFlags::TFD_CLOEXEC)?,
            timer_ms: None,
            clock,
            spin: may_spin.then(Backoff::default),
            watch: PollState::default(),
            next_yield: Instant::now(),
        };
        // Neither needs reading: each write and each expiry is an edge.
        poller.add(&poller.bell.eventfd, BELL, EpollFlags::EPOLLIN)?;
        poller.add(&poller.timer, TIMER, EpollFlags::EPOLLIN)?;
        Ok(poller)
    }

    pub fn waker(&self) -> Waker {
        self.bell.clone().into()
    }

    pub fn watch_listener(&self, listener: impl AsFd, index: usize) -> io::Result<()> {
        self.add(listener, FIRST_LISTENER + index as u64, EpollFlags::EPOLLIN)
    }

    /// Until the socket is closed.
    pub fn watch_socket(&self, socket: impl AsFd, key: u32) -> io::Result<()> {
        self.add(socket, key.into(), EpollFlags::EPOLLIN | EpollFlags::EPOLLOUT | EpollFlags::EPOLLRDHUP)
    }

    fn add(&self, source: impl AsFd, data: u64, flags: EpollFlags) -> io::Result<()> {
        Ok(self.epoll.add(source, EpollEvent::new(flags | EpollFlags::EPOLLET, data))?)
    }

    /// A timer that is due sooner is left alone, so traffic that keeps moving a deadline away costs nothing.
    pub fn wake_by(&mut self, due_ms: u64) {
        if self.timer_ms.is_none_or(|timer_ms| due_ms < timer_ms) {
            self.timer_ms = Some(due_ms);
            // Zero would stop the timer.
            let wait = self.clock.until(due_ms).clamp(Duration::from_nanos(1), LONGEST_WAIT);
            self.timer
                .set(Expiration::OneShot(wait.into()), TimerSetTimeFlags::empty())
                .expect("a valid time");
        }
    }

    /// Gathers the news. Unless the shard is `busy`, waits for some.
    pub async fn wait(&mut self, busy: bool, reactor_has_work: bool) {
        if reactor_has_work {
            self.make_way();
            let sleeps = !busy && self.bell.may_sleep(IN_REACTOR);
            self.visit_reactor(sleeps).await;
            self.collect(false);
        } else if busy {
            self.collect(false);
        } else if !self.spin() {
            self.collect(self.bell.may_sleep(IN_EPOLL));
        }
        // A swap, so that the turn sees all that was done before the last ring.
        self.bell.state.swap(AWAKE, Ordering::SeqCst);
    }

    /// Lets the threads that serve the disk have this core, such as the kernel's that finishes a write. Behind a
    /// shard that seldom sleeps, they and all confirms would wait for the scheduler's next tick.
    pub fn make_way(&mut self) {
        let began = Instant::now();
        if began >= self.next_yield {
            std::thread::yield_now();
            let away = began.elapsed();
            if away > LONG_ABSENCE {
                self.next_yield = began + away * ABSENCE_PAYBACK;
            }
        }
    }

    /// True if news came.
    fn spin(&mut self) -> bool {
        let Some(backoff) = &mut self.spin else { return false };
        if backoff.left > 0 {
            backoff.left -= 1;
            return false;
        }
        let (started, last_length) = (Instant::now(), backoff.length);
        let mut found = false;
        while !found && started.elapsed() < SPIN {
            self.collect(false);
            found = self.event_count > 0 || self.bell.state.load(Ordering::Relaxed) == RUNG;
        }
        let length =
            if found { last_length / 2 } else { (last_length * 2).clamp(1, MOST_WAITS_WITHOUT_SPIN) };
        self.spin = Some(Backoff { length, left: if found { 0 } else { length } });
        found
    }

    /// Lets the reactor submit and complete what it has. Merely yielding would run this task again first.
    async fn visit_reactor(&mut self, sleeps: bool) {
        let context = &mut Context::from_waker(&self.bell.task);
        let _nudges = if sleeps {
            // The first answer may be about news that we have collected since.
            while self.pollable.poll_readable(context, &mut self.watch).is_ready() {}
            None
        } else {
            Some([Duration::from_nanos(250), SECOND_NUDGE].map(|pause| nudge(pause, context)))
        };
        let mut has_yielded = false;
        future::poll_fn(
            |_| {
                if mem::replace(&mut has_yielded, true) { Poll::Ready(()) } else { Poll::Pending }
            },
        )
        .await;
    }

    fn collect(&mut self, sleeps: bool) {
        let timeout = if sleeps { EpollTimeout::NONE } else { EpollTimeout::ZERO };
        self.event_count = match self.epoll.wait(&mut self.events, timeout) {
            Err(Errno::EINTR) => 0,
            result => result.expect("a valid epoll set"),
        };
    }

    pub fn events(&mut self) -> impl Iterator<Item = Event> {
        self.events[..mem::take(&mut self.event_count)].iter().filter_map(|event| match event.data() {
            BELL => None,
            TIMER => {
                self.timer_ms = None;
                None
            }
            listener @ FIRST_LISTENER.. => Some(Event::Acceptable((listener - FIRST_LISTENER) as usize)),
            key => Some(Event::Socket(SocketEvent {
                key: key as u32,
                readable: event.events().intersects(EpollFlags::EPOLLIN | EpollFlags::EPOLLERR),
                writable: event.events().intersects(EpollFlags::EPOLLOUT | EpollFlags::EPOLLERR),
                closing: event
                    .events()
                    .intersects(EpollFlags::EPOLLRDHUP | EpollFlags::EPOLLHUP | EpollFlags::EPOLLERR),
            })),
        })
    }
}

/// The shortest timer from `pause` up that has not run out by the time that it is registered.
fn nudge(mut pause: Duration, context: &mut Context) -> Timer {
    loop {
        let mut timer = Timer::new(pause);
        if Pin::new(&mut timer).poll(context).is_pending() {
            return timer;
        }
        pause *= 2;
    }
}

#[cfg(test)]
mod tests {
    use std::thread;

    use super::*;

    /// No test can stop the thread between two steps of glommio's, but it can see that no timer fires.
    #[test]
    fn a_shard_that_loses_its_core_is_not_preempted() {
        crate::shard::executor::make().unwrap().run(async {
            Poller::new(Clock::start(Default::default()), false).await.unwrap().wait(true, true).await;
            thread::sleep(Duration::from_millis(250));
            assert!(!glommio::executor().need_preempt());
        });
    }
}
