//! Taking a sample allocates nothing: the demo guest and a made-up Linux are sampled under an
//! allocator that counts.

#![allow(unsafe_code)]

#[path = "../sampler/src/capture/tests/made_up.rs"]
mod made_up;

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::process::ExitCode;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, mpsc};

use libtest_mimic::{Arguments, Trial};
use tprof_guest_images::DEMO;
use tprof_introspect::image::Kernel;
use tprof_introspect::os::GuestOs;
use tprof_introspect::user::Program;
use tprof_machine::{
    Client, Config, Cpu, Exit, Handle, Machine, Observer, Protocol, Site, check_kvm,
};
use tprof_sampler::{
    Architecture, Arm64, Arm64Register, Backtrace, Capturer, Description, Event, Feed, Guest,
    GuestMemory, Output, Sampler, Settings, Vcpu, VcpuSampler, X86_64, X86Register,
};
use tprof_sys::Kicks;

/// The guest is stopped after this many.
const KICKS: u32 = 500;

thread_local! {
    static ALLOCATIONS: Cell<u64> = const { Cell::new(0) };
}

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: each call is passed on as it is. The trait's other methods are made of these two.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promises are the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the block came from `System`, with this layout.
        unsafe { System.dealloc(block, layout) }
    }
}

fn count(total: &AtomicU64, work: impl FnOnce()) {
    let before = ALLOCATIONS.get();
    work();
    total.fetch_add(ALLOCATIONS.get() - before, Relaxed);
}

#[derive(Default)]
struct Totals {
    by_sampler: AtomicU64,
    /// A backtrace allocates, so this shows that allocations on a vCPU's thread are seen.
    by_backtrace: AtomicU64,
}

struct Counted<'a> {
    sampler: VcpuSampler<'a>,
    guest: &'a Guest,
    totals: &'a Totals,
    machine: &'a Handle,
    kicks: u32,
}

impl Observer for Counted<'_> {
    fn kicked(&mut self, kicks: Kicks, site: Site, cpu: &mut Cpu) {
        count(&self.totals.by_sampler, || self.sampler.kicked(kicks, site, cpu));
        self.kicks += 1;
        if self.kicks == KICKS {
            self.machine.stop();
        }
    }

    fn exited(&mut self, exit: Exit, cpu: &mut Cpu) {
        count(&self.totals.by_sampler, || self.sampler.exited(exit, cpu));
    }

    fn stopped(&mut self, cpu: &mut Cpu) {
        count(&self.totals.by_backtrace, || drop(Backtrace::of(self.guest, cpu)));
    }
}

struct NullClient;

impl Client for NullClient {
    fn console_output(&self, _: &[u8]) {}
    fn console_drained(&self) {}
    fn notice(&self, _: &str) {}
    fn call(&self, _: u32, _: &[u8]) -> Result<Vec<u8>, i32> {
        Err(-1)
    }
}

fn taking_a_sample_allocates_nothing() {
    let protocol =
        if cfg!(target_arch = "aarch64") { Protocol::Arm64Elf } else { Protocol::PlainElf };
    let machine = Machine::new(&Config::new(protocol, DEMO.to_vec(), 64 << 20)).unwrap();
    let program = Program::parse("demo", DEMO.to_vec()).unwrap();
    let text = Kernel::parse(DEMO).unwrap().text();
    let guest = Arc::new(Guest::new(Description::new(text, GuestOs::Bare, &[program])));
    let settings = Settings::new(Event::parse_list("cycles,exits").unwrap(), 2000).unwrap();
    let sampler = Sampler::new(settings, Arc::clone(&guest), 1, machine.clock_hz()).unwrap();

    let (handle, totals) = (machine.handle(), Totals::default());
    sampler.switch(true);
    let observe = |index, cpu: &Cpu| {
        let sampler = sampler.for_vcpu(index, cpu)?;
        Ok(Counted { sampler, guest: &guest, totals: &totals, machine: &handle, kicks: 0 })
    };
    machine.run(&NullClient, observe).unwrap();

    let (mut samples, mut has_callers) = (0, false);
    let (_, hung_up) = mpsc::channel();
    sampler.drain(&hung_up, |output| {
        if let Output::Batch(batch) = output {
            samples += batch.samples.iter().filter(|it| it.event == 0).count();
            has_callers |= batch.frames.iter().any(|frame| frame.is_return);
        }
    });
    assert!(samples > 20 && has_callers, "{samples} samples");
    assert!(totals.by_backtrace.into_inner() > 0);
    assert_eq!(totals.by_sampler.into_inner(), 0);
}

/// The first sample of each code takes a longer path than later ones, so both are counted.
fn sampling_linux_allocates_nothing<V: Vcpu>(vcpu: fn(bool) -> V) {
    let guest = Arc::new(made_up::linux());
    let settings = Settings::new(Event::parse_list("wall-clock").unwrap(), 1000).unwrap();
    let sampler = Sampler::new(settings, Arc::clone(&guest), 1, 1_000_000_000).unwrap();
    let (mut feed, mut capturer) = (Feed::new(&sampler, 0).unwrap(), Capturer::new(&guest, true));
    let allocations = AtomicU64::new(0);
    for mut cpu in [true, false, true, false].map(vcpu) {
        count(&allocations, || assert!(feed.capture(0, &mut capturer, &mut cpu)));
    }

    let (mut batches, (_, hung_up)) = (Vec::new(), mpsc::channel());
    sampler.drain(&hung_up, |output| {
        if let Output::Batch(batch) = output {
            batches.push(batch);
        }
    });
    let [batch] = &batches[..] else { panic!("{batches:?}") };
    let has_frame = |address| batch.frames.iter().any(|frame| frame.address == address);
    assert!(made_up::kernel_frames().into_iter().chain(made_up::USER_FRAMES).all(has_frame));
    assert!(batch.objects.iter().any(|object| object.name == "/usr/lib/libc.so.6"));
    assert_eq!((batch.samples.len(), batch.tasks[0].comm.as_str()), (4, "dd"));
    assert_eq!(allocations.into_inner(), 0);
}

fn main() -> ExitCode {
    let lacks_kvm = check_kvm().is_err();
    let reason = if lacks_kvm { " (no /dev/kvm)" } else { "" };
    let trial = |name: &str, test: fn()| {
        Trial::test(name, move || {
            test();
            Ok(())
        })
    };
    let trials = vec![
        trial(
            &format!("taking_a_sample_allocates_nothing{reason}"),
            taking_a_sample_allocates_nothing,
        )
        .with_ignored_flag(lacks_kvm),
        trial("sampling_x86_64_linux_allocates_nothing", || {
            sampling_linux_allocates_nothing(made_up::x86_64)
        }),
        trial("sampling_arm64_linux_allocates_nothing", || {
            sampling_linux_allocates_nothing(made_up::arm64)
        }),
    ];
    libtest_mimic::run(&Arguments::from_args(), trials).exit_code()
}
