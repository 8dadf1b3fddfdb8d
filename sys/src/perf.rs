//! A host perf event that counts for one thread, and at each overflow kicks it, writes a sample to
//! a ring, or runs a BPF program.

pub(crate) mod output;
pub(crate) mod ring;

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd};
use std::sync::LazyLock;

use kvm_ioctls::Kvm;
use perf_event_open_sys::bindings::{self as perf, perf_event_attr};
use perf_event_open_sys::{ioctls, perf_event_open};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use self::ring::{Backlog, HostSample, Ring};
use crate::counter::NEVER;
use crate::{Counter, Kick};

// From <asm-generic/fcntl.h>; the libc crate has them only for some targets.
const F_SETSIG: i32 = 10;
const F_SETOWN_EX: i32 = 15;
const F_OWNER_TID: i32 = 0;

/// Some Intel CPUs take only periods that are multiples of this.
const PERIOD_MULTIPLE: u64 = 128;
/// An interrupt that was pending is taken within two instructions of being unmasked.
const UNMASKED_BYTES: u64 = 8;

/// Arm's PMCR.N cannot be read in user mode, and Linux may open an event that no counter can ever
/// hold. But it refuses a group that cannot fit, and a second `cycles` takes an event counter.
static HAS_ONLY_CYCLE_COUNTER: LazyLock<bool> = LazyLock::new(|| {
    let open = |leader: Option<&_>| {
        let attr = attributes(Counter::CYCLES, true, false, leader.is_none());
        PerfEvent::from_attributes(leader, attr)
    };
    let is_too_many = |error: io::Error| error.raw_os_error() == Some(libc::EINVAL);
    open(None).is_ok_and(|leader| open(Some(&leader)).is_err_and(is_too_many))
});

/// AMD's counters leave the host out by a bit of the event select, which KVM's own PMU ignores
/// (`reserved_bits` in arch/x86/kvm/svm/pmu.c). So a host that is itself a guest may count us too.
static COUNTS_THE_HOST: LazyLock<bool> =
    LazyLock::new(|| PerfEvent::counts_this_thread(attributes(Counter::CYCLES, true, false, true)));

/// An open [`Counter`].
#[derive(Debug)]
pub struct PerfEvent {
    file: File,
    ring: Option<Ring>,
    /// Samples that the host took elsewhere are its own, whatever KVM says.
    guest_interrupt_pc: Option<u64>,
}

fn check(result: i32) -> io::Result<i32> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}

fn attributes(counter: Counter, user: bool, kernel: bool, is_leader: bool) -> perf_event_attr {
    let mut attr = perf_event_attr::default();
    (attr.type_, attr.config) = (counter.kind, counter.config);
    attr.__bindgen_anon_3.config1 = counter.config1;
    attr.__bindgen_anon_1.sample_period = NEVER;
    attr.read_format =
        (perf::PERF_FORMAT_TOTAL_TIME_ENABLED | perf::PERF_FORMAT_TOTAL_TIME_RUNNING).into();
    // A member waits for its leader. The kernel would leave a disabled one out when it checks
    // that the group fits.
    attr.set_disabled(is_leader.into());
    // Arm's driver leaves a disabled leader out too, unless it has this flag. No vCPU execs.
    attr.set_enable_on_exec(is_leader.into());
    // To a software clock the whole guest is host kernel time, so modes are told apart later.
    if !counter.is_software() {
        attr.set_exclude_host(1);
        attr.set_exclude_user((!user).into());
        attr.set_exclude_kernel((!kernel).into());
    }
    attr
}

impl PerfEvent {
    /// The event starts switched off. A hardware one counts only while the guest runs.
    pub fn open(counter: Counter, user: bool, kernel: bool) -> io::Result<Self> {
        Self::open_in(None, counter, user, kernel)
    }

    /// Opens each counter, with whether it counts user and kernel mode. They form one group,
    /// and so count over the same intervals, if the PMU has room. Otherwise they are multiplexed.
    pub fn open_all(counters: &[(Counter, bool, bool)]) -> io::Result<Vec<Self>> {
        let open = |as_group: bool| {
            counters.iter().try_fold(Vec::new(), |mut events, &(counter, user, kernel)| {
                let leader = if as_group { events.first() } else { None };
                events.push(Self::open_in(leader, counter, user, kernel)?);
                io::Result::Ok(events)
            })
        };
        // The kernel accepts a group that fits an empty PMU. That never runs while a pinned event,
        // such as the NMI watchdog, holds one of the counters.
        let runs = |group: &Vec<Self>| match &group[..] {
            [leader, _, ..] if !counters[0].0.is_software() => {
                leader.count_during(|| ()).running_ns > 0
            }
            _ => true,
        };
        open(true).ok().filter(runs).map_or_else(|| open(false), Ok)
    }

    /// As a member of `leader`'s group, if there is one.
    fn open_in(
        leader: Option<&Self>,
        counter: Counter,
        user: bool,
        kernel: bool,
    ) -> io::Result<Self> {
        Self::check_counter(counter)?;
        Self::from_attributes(leader, attributes(counter, user, kernel, leader.is_none()))
    }

    /// Like [`Self::open`], for an event that keeps a sample of every `period` for [`Self::drain`].
    pub fn open_ring(counter: Counter, user: bool, kernel: bool, period: u64) -> io::Result<Self> {
        Self::check_counter(counter)?;
        let has_host_pc = cfg!(target_arch = "aarch64") && counter.is_software();
        let mut attr = attributes(counter, user, kernel, true);
        attr.__bindgen_anon_1.sample_period = period.clamp(1, NEVER);
        Ring::ask_for_fields(&mut attr, has_host_pc);
        let mut event = Self::from_attributes(None, attr)?;
        event.ring = Some(Ring::map(&event.file, has_host_pc)?);
        Ok(event)
    }

    /// Like [`Self::open`], for a `thread` of another process. It overflows every `period`. With
    /// `counts_host`, a hardware event also counts while the guest does not run.
    pub fn open_on(
        thread: u32,
        (counter, user, kernel): (Counter, bool, bool),
        counts_host: bool,
        period: u64,
    ) -> io::Result<Self> {
        Self::check_counter(counter)?;
        let mut attr = attributes(counter, user, kernel, true);
        attr.__bindgen_anon_1.sample_period = period.clamp(1, NEVER);
        attr.set_exclude_host(attr.exclude_host() & u64::from(!counts_host));
        Self::on_thread(thread, None, attr)
    }

    /// Makes [`Self::drain`] attribute to the host every sample that it did not take at `pc`.
    pub fn set_guest_interrupt_pc(&mut self, pc: Option<u64>) {
        self.guest_interrupt_pc = pc;
    }

    /// What is in its ring, if it has one.
    pub fn backlog(&self) -> Backlog {
        self.ring.as_ref().map(Ring::backlog).unwrap_or_default()
    }

    /// Takes the samples of the last `backlog` out of its ring, oldest first.
    pub fn drain(&mut self, backlog: Backlog, mut visit: impl FnMut(HostSample)) {
        let Some(ring) = &mut self.ring else { return };
        ring.drain(backlog, |mut sample| {
            if let (Some(pc), Some(from_guest)) = (sample.host_pc, self.guest_interrupt_pc)
                && pc.abs_diff(from_guest) > UNMASKED_BYTES
            {
                sample.guest_ip = None;
            }
            visit(sample);
        });
    }

    fn check_counter(counter: Counter) -> io::Result<()> {
        if counter.is_software() {
            return Ok(());
        }
        if cfg!(target_arch = "aarch64") && !counter.is_arm_cycles() && *HAS_ONLY_CYCLE_COUNTER {
            return Err(io::Error::other(
                "the host's PMU has only its cycle counter (PMCR.N is 0)",
            ));
        }
        let why = "the host's PMU is virtual, and cannot count a guest apart from its host";
        if *COUNTS_THE_HOST { Err(io::Error::other(why)) } else { Ok(()) }
    }

    /// Whether cycles that are asked for by `attr` include those of a loop outside any guest.
    fn counts_this_thread(attr: perf_event_attr) -> bool {
        const TURNS: u64 = 20_000;
        let spin = || (0..TURNS).for_each(|turn| _ = std::hint::black_box(turn));
        // No core takes eight turns in a cycle.
        let counts = || {
            Self::from_attributes(None, attr)
                .is_ok_and(|it| it.count_during(spin).count > TURNS / 8)
        };
        if !counts() {
            return false;
        }
        // A real AMD core may count the host too while SVM is off. Before Linux 6.12, KVM turns
        // that on only while a VM exists.
        let _vm = Kvm::new().and_then(|kvm| kvm.create_vm());
        counts()
    }

    /// Switches a new event on for as long as `work` takes.
    fn count_during(&self, work: impl FnOnce()) -> Reading {
        self.switch(true);
        work();
        self.switch(false);
        self.read().unwrap_or_default()
    }

    fn from_attributes(leader: Option<&Self>, attr: perf_event_attr) -> io::Result<Self> {
        Self::on_thread(0, leader, attr)
    }

    /// Thread 0 is the calling one.
    fn on_thread(id: u32, leader: Option<&Self>, mut attr: perf_event_attr) -> io::Result<Self> {
        attr.size = size_of_val(&attr).try_into().map_err(io::Error::other)?;
        let group = leader.map_or(-1, |leader| leader.file.as_raw_fd());
        let flags = perf::PERF_FLAG_FD_CLOEXEC.into();
        // SAFETY: `attr` is live, and says its own size.
        let fd =
            check(unsafe { perf_event_open(&raw mut attr, id.cast_signed(), -1, group, flags) })?;
        // SAFETY: the descriptor is new, and nobody else owns it.
        let file = unsafe { File::from_raw_fd(fd) };
        Ok(Self { file, ring: None, guest_interrupt_pc: None })
    }

    /// Describes a failure of [`Self::open`], with the remedy if there is one.
    pub fn explain(error: &io::Error) -> String {
        match error.raw_os_error() {
            Some(libc::EACCES | libc::EPERM) => {
                "counters are forbidden (sudo sysctl kernel.perf_event_paranoid=1)".to_owned()
            }
            Some(libc::ENOENT | libc::ENODEV | libc::EOPNOTSUPP | libc::ENOSYS) => {
                "the host has no such counter".to_owned()
            }
            None => error.to_string(),
            _ => format!("the host refuses the counter ({error})"),
        }
    }

    /// Makes each overflow send `kick` to the calling thread. One that finds the kick still waiting
    /// is the last until [`Self::overflow_in`] is called again.
    pub fn kick_on_overflow(&self, kick: Kick) -> io::Result<()> {
        let fd = self.file.as_raw_fd();
        let owner = [F_OWNER_TID, rustix::thread::gettid().as_raw_pid()];
        // SAFETY: `owner` is laid out as `struct f_owner_ex`; the other calls take integers.
        unsafe {
            check(libc::fcntl(fd, F_SETOWN_EX, owner.as_ptr()))?;
            check(libc::fcntl(fd, F_SETSIG, kick.signal()))?;
            check(libc::fcntl(fd, libc::F_SETFL, libc::O_ASYNC)).map(drop)
        }
    }

    /// Starts or stops counting.
    pub fn switch(&self, on: bool) {
        let fd = self.file.as_raw_fd();
        // SAFETY: these take no pointer, and cannot fail on a perf descriptor.
        unsafe { if on { ioctls::ENABLE(fd, 0) } else { ioctls::DISABLE(fd, 0) } };
    }

    /// Starts a period of `count` events, now.
    pub fn overflow_in(&self, count: u64) {
        let set = |period: u64| {
            // SAFETY: the argument is the address of a live u64, which the kernel only reads.
            unsafe { ioctls::PERIOD(self.file.as_raw_fd(), &raw const period as u64) == 0 }
        };
        if !set(count.clamp(1, NEVER)) {
            set(count.clamp(1, NEVER).next_multiple_of(PERIOD_MULTIPLE));
        }
    }

    /// The count so far, unless the host has taken the counter away.
    pub fn read(&self) -> Option<Reading> {
        let mut reading = Reading::default();
        (&self.file).read_exact(reading.as_mut_bytes()).ok().map(|()| reading)
    }
}

impl AsFd for PerfEvent {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

/// What a [`PerfEvent`] has counted.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Reading {
    /// The count.
    pub count: u64,
    /// For how long it was to count.
    pub enabled_ns: u64,
    /// For how much of that it had a counter.
    pub running_ns: u64,
}

impl Reading {
    /// What was added after `earlier`.
    pub fn since(&self, earlier: &Self) -> Self {
        Self {
            count: self.count.saturating_sub(earlier.count),
            enabled_ns: self.enabled_ns.saturating_sub(earlier.enabled_ns),
            running_ns: self.running_ns.saturating_sub(earlier.running_ns),
        }
    }

    /// The count, as if the event had had a counter all the time.
    pub fn scaled(&self) -> u64 {
        let weighted = u128::from(self.count) * u128::from(self.enabled_ns);
        let scaled = weighted.checked_div(self.running_ns.into());
        scaled.map_or(self.count, |it| it.try_into().unwrap_or(u64::MAX))
    }
}

#[cfg(all(test, target_arch = "aarch64"))]
mod tests {
    use super::*;
    use crate::{Kicks, thread_time_ns};

    const INSTRUCTIONS: Counter = Counter::hardware(perf::PERF_COUNT_HW_INSTRUCTIONS);

    /// There is no guest here, so the event is turned on this thread's own code.
    #[test]
    #[ignore = "needs a PMU"]
    fn cycles_are_sampled() {
        const PERIOD: u64 = 1_000_000;
        let mut attr = attributes(Counter::CYCLES, true, false, true);
        attr.set_exclude_host(0);
        let (event, kick) = (PerfEvent::from_attributes(None, attr).unwrap(), Kick::PMU);
        Kick::install().unwrap();
        event.kick_on_overflow(kick).unwrap();
        event.overflow_in(PERIOD);
        event.switch(true);
        let mut samples = 0;
        while event.read().unwrap().count < 50 * PERIOD + PERIOD / 2 {
            (0..10_000).for_each(|n| _ = std::hint::black_box(n));
            samples += u32::from(Kicks::take().contains(kick));
        }
        assert!((45..=50).contains(&samples), "{samples}");
    }

    /// Without `exclude_host`, an event behaves as all do where that is ignored.
    #[test]
    #[ignore = "needs a PMU"]
    fn a_counter_that_counts_the_host_too_is_found_out() {
        let mut attr = attributes(Counter::CYCLES, true, false, true);
        assert!(!PerfEvent::counts_this_thread(attr));
        attr.set_exclude_host(0);
        assert!(PerfEvent::counts_this_thread(attr));
    }

    /// The largest group of `INSTRUCTIONS` that the kernel accepts, or 33 of them.
    fn full_group() -> Vec<PerfEvent> {
        let leader = PerfEvent::open(INSTRUCTIONS, true, false).unwrap();
        let join = |_| PerfEvent::open_in(Some(&leader), INSTRUCTIONS, true, false).ok();
        let members: Vec<_> = (0..32).map_while(join).collect();
        [leader].into_iter().chain(members).collect()
    }

    #[test]
    #[ignore = "needs a PMU"]
    fn events_that_would_fill_the_pmu_run_while_a_watchdog_holds_a_counter() {
        if *HAS_ONLY_CYCLE_COUNTER {
            return assert!(PerfEvent::open_all(&[(INSTRUCTIONS, true, false)]).is_err());
        }
        let mut attr = attributes(INSTRUCTIONS, true, false, true);
        attr.set_pinned(1);
        let watchdog = PerfEvent::from_attributes(None, attr).unwrap();
        watchdog.switch(true);
        let group = full_group();
        assert_eq!(group[0].count_during(|| ()).running_ns, 0);

        let events = PerfEvent::open_all(&vec![(INSTRUCTIONS, true, false); group.len()]).unwrap();
        for event in &events {
            event.switch(true);
        }
        let began = thread_time_ns();
        while events.iter().any(|event| event.read().unwrap().running_ns == 0) {
            assert!(thread_time_ns() - began < 500_000_000, "an event never runs");
        }
    }

    /// `PMCR_N` says how many event counters there are, if that is known.
    #[test]
    #[ignore = "needs a PMU"]
    fn a_group_takes_as_many_events_as_can_count() {
        let expected = std::env::var("PMCR_N").ok().map(|it| it.parse::<usize>().unwrap());
        if expected == Some(0) {
            for counter in [INSTRUCTIONS, Counter::raw(0x08), Counter::raw(0x21)] {
                let why = PerfEvent::explain(&PerfEvent::open(counter, true, true).unwrap_err());
                assert!(why.contains("PMCR.N is 0"), "{why}");
            }
            return assert!(PerfEvent::open(Counter::raw(0x11), true, true).is_ok());
        }
        let group = full_group();
        assert!(group.len() <= 32 && expected.is_none_or(|it| it == group.len()));
        // A group that is too large is never given the PMU.
        assert!(group[0].count_during(|| ()).running_ns > 0);
    }
}
