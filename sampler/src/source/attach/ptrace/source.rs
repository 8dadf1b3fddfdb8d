//! Pauses one vCPU at each point of a timer.
//!
//! The points follow the wall clock. One that finds the thread asleep leaves it so. The others give
//! samples, whose weights are kept to the time for which the thread has really had a core.

use std::thread;
use std::time::Duration;

use tprof_introspect::memory::{PhysAddr, VirtAddr, VirtualMemory};
use tprof_introspect::os::linux::root_table::image_start;
use tprof_introspect::paging::AddressSpace;
use tprof_introspect::unwind::Frame;
use tprof_sys::ptrace::{RunPage, VcpuRegisters};
use tprof_sys::{ThreadState, monotonic_ns};

use crate::capture::{Code, FrameSink, GuestMemory, X86Register};
use crate::event_source::VcpuState;
use crate::quartile::{Quartile, advance};
use crate::source::attach::programs::MissingProgram;
use crate::source::attach::ram::Ram;
use crate::source::attach::state::{Copies, Memory, State};
use crate::source::attach::vcpu_recorder::VcpuRecorder;
use crate::source::attach::{AttachError, Detachment, Shared};
use crate::source::pacer::{GUEST_SHARE, Pacer, Spacing, Weight};

/// The longest that a change of the switch goes unnoticed.
const LONGEST_SLEEP_NS: u64 = 20_000_000;
/// What a pause is assumed to take until some have been timed.
const FIRST_GUESS_NS: u64 = 100_000;
/// Linux enables `SYSCALL` as it starts, and no firmware does.
const EFER_SYSCALL: u64 = 1;
/// `sti; hlt`
const HALT: u16 = 0xf4fb;

pub(in crate::source::attach) struct Source {
    page: RunPage,
    /// Where Linux starts, and where in RAM that is.
    image: Option<(VirtAddr, PhysAddr)>,
    per_cpu_base: Option<VirtAddr>,
}

/// One event's points.
struct Timer {
    event: usize,
    pacer: Pacer,
    /// The thread's time on a core that samples stand for.
    covered_ns: u64,
}

impl Timer {
    /// The part of `weight` for which the thread has had a core, which by now is for `on_core_ns`.
    /// Points are random, so the two may differ by a span.
    fn limit(&mut self, weight: Weight, on_core_ns: u64) -> Weight {
        let (period, span) = (self.pacer.period(), self.pacer.span());
        let owed = |slack: i64| {
            on_core_ns.saturating_add_signed(slack).saturating_sub(self.covered_ns) / period
        };
        let periods = weight.periods.clamp(owed(-span.cast_signed()), owed(span.cast_signed()));
        self.covered_ns += periods * period;
        Weight { periods, throttled: weight.throttled.min(periods.saturating_sub(1)) }
    }
}

impl Source {
    pub(super) fn new(shared: &Shared, page: RunPage, apic_id: u32) -> Self {
        let (ram, os) = (shared.ram(), &shared.collector.guest.os);
        let memory = AddressSpace::new(&ram, shared.found.paging);
        let per_cpu_base =
            os.layout().and_then(|it| it.per_cpu_base(&memory, shared.bias, apic_id));
        Self {
            page,
            image: image_start(&ram, shared.found.paging).filter(|_| os.is_linux()),
            per_cpu_base,
        }
    }

    pub(in crate::source::attach) fn run(self, mut recorder: VcpuRecorder<'_>) {
        let shared = recorder.shared;
        match self.sample_until_over(&mut recorder) {
            Ok(()) | Err(AttachError::Ended) => {}
            Err(error) => shared.end(Detachment::Failed(error.to_string())),
        }
        if recorder.is_on {
            recorder.end_interval();
        }
    }

    fn sample_until_over(&self, recorder: &mut VcpuRecorder<'_>) -> Result<(), AttachError> {
        let (shared, thread) = (recorder.shared, &recorder.vcpu.thread);
        let ram = shared.ram();
        let sources = shared.collector.sources.iter().enumerate().filter(|it| it.1.needs_samples());
        let timer = |event, period| Timer {
            event,
            pacer: Pacer::new(period, fastrand::Rng::new()),
            covered_ns: 0,
        };
        let mut timers: Vec<_> =
            sources.filter_map(|(event, it)| Some(timer(event, it.timer_period?))).collect();
        // The timers' clock stands still during a sample.
        let (mut cost, mut excluded_ns) = (Quartile(FIRST_GUESS_NS), 0);
        let on_core_ns = || thread.times().map(|it| it[0]).ok_or(AttachError::Ended);
        while !shared.is_over() {
            let (now, spacing) = (
                monotonic_ns() - excluded_ns,
                Spacing::of(GUEST_SHARE * cost.0 * timers.len() as u64),
            );
            if recorder.follow_switch() {
                for timer in &mut timers {
                    timer.pacer.restart(now, spacing);
                    timer.covered_ns = on_core_ns()?;
                }
            }
            if recorder.is_on && recorder.time.is_due() {
                recorder.end_interval().ok_or(AttachError::Ended)?;
            }
            let next = timers.iter_mut().min_by_key(|it| it.pacer.due()).filter(|_| recorder.is_on);
            let wait_ns = next.as_ref().map_or(u64::MAX, |it| it.pacer.due().saturating_sub(now));
            let (Some(timer), 0) = (next, wait_ns) else {
                thread::park_timeout(Duration::from_nanos(wait_ns.min(LONGEST_SLEEP_NS)));
                continue;
            };
            let weight = timer.pacer.advance(now, spacing);
            if thread.state().ok_or(AttachError::Ended)? == ThreadState::Runnable {
                self.sample(recorder, &ram, timer.event, |on_core_ns| {
                    timer.limit(weight, on_core_ns)
                })?;
                let took_ns = advance(&mut excluded_ns, monotonic_ns() - now);
                cost.add(took_ns);
            }
        }
        Ok(())
    }

    fn sample(
        &self,
        recorder: &mut VcpuRecorder<'_>,
        ram: &Ram<'_>,
        event: usize,
        weigh: impl FnOnce(u64) -> Weight,
    ) -> Result<(), AttachError> {
        let (shared, thread) = (recorder.shared, &recorder.vcpu.thread);
        let (mut weigh, mut weight) = (Some(weigh), Weight { periods: 0, throttled: 0 });
        loop {
            let (pause, registers) =
                self.page.pause(thread.id).map_err(super::refusal(shared.vm.pid))?;
            let began = monotonic_ns();
            if let Some(weigh) = weigh.take() {
                weight = weigh(thread.times().ok_or(AttachError::Ended)?[0]);
            }
            ram.forget();
            recorder.begin(event, began, weight);
            let (state, missing) = match registers {
                Some(registers) if weight.periods > 0 => self.capture(recorder, ram, &registers),
                _ => (VcpuState::Vmm, None),
            };
            drop(pause);
            recorder.time.sampling_ns[1] += monotonic_ns() - began;
            // The vCPU does not wait while a program is read.
            if missing.is_some_and(|it| recorder.load(it, ram)) {
                continue;
            }
            if weight.periods > 0 && !shared.is_over() && recorder.count(event, state, weight) {
                recorder.send();
            }
            return Ok(());
        }
    }

    fn capture(
        &self,
        recorder: &mut VcpuRecorder<'_>,
        ram: &Ram<'_>,
        registers: &VcpuRegisters,
    ) -> (VcpuState, Option<MissingProgram>) {
        let (mut cpu, copies) = (super::cpu(registers), Copies::default());
        let (running, memory) =
            (VcpuState::Running { user: cpu.is_user }, Memory { ram, copies: &copies });
        let leaf = Frame { address: VirtAddr(cpu.registers.ip), is_return: false };
        if let Some((start, in_ram)) = self.image {
            let mut tables = cpu.paging.without_isolation().into_iter().chain([cpu.paging]);
            let Some(whole) = tables.find(|it| it.translate(ram, start) == Some(in_ram)) else {
                if recorder.is_first
                    && !(registers.is_nested || registers.is_in_smm)
                    && registers.system.efer & EFER_SYSCALL == 0
                {
                    recorder.shared.end(Detachment::Restarted);
                }
                recorder.push(leaf, cpu.is_user, registers.is_nested.then_some(Code::NestedGuest));
                recorder.ring.set_cut(recorder.shared.call_graph);
                return (running, None);
            };
            cpu.paging = whole;
        }
        // KVM polls for a while before it lets a halted vCPU's thread sleep.
        if !cpu.is_user
            && memory.through(cpu.paging).read_u16(leaf.address + 2_u64.wrapping_neg())
                == Some(HALT)
        {
            return (VcpuState::Idle, None);
        }
        cpu.others.extend(self.per_cpu_base.map(|it| (X86Register::KernelGsBase, it.0)));
        (running, recorder.capture(&mut State { cpu, memory }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn weights_add_up_to_the_time_on_a_core_however_long_the_thread_waited() {
        let one = Weight { periods: 1, throttled: 0 };
        for on_core_per_point in [1000, 250, 3000] {
            let mut timer = Timer {
                event: 0,
                pacer: Pacer::new(1000, fastrand::Rng::with_seed(1)),
                covered_ns: 0,
            };
            let periods: u64 =
                (1..=400).map(|point| timer.limit(one, point * on_core_per_point).periods).sum();
            assert!(periods.abs_diff(400 * on_core_per_point / 1000) <= 1, "{periods}");
        }
    }
}
