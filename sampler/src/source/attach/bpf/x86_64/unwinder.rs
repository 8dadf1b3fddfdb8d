//! Captures an x86 sample, after a search for its stack pointer if it has none.

use std::sync::Arc;

use tprof_introspect::image::Kernel;
use tprof_introspect::memory::VirtAddr;
use tprof_introspect::symbols::SymbolTable;
use tprof_introspect::unwind::Frame;
use tprof_introspect::unwind::x86_64::Registers;

use super::search::{Found, ImageFunctions, Search};
use super::{KvmVcpu, SP, is_intel};
use crate::capture::{Code, FrameSink, GuestMemory};
use crate::source::attach::Shared;
use crate::source::attach::bpf::program::STACK_TOP;
use crate::source::attach::bpf::record::Head;
use crate::source::attach::programs::MissingProgram;
use crate::source::attach::state::State;
use crate::source::attach::vcpu_recorder::VcpuRecorder;

pub(in crate::source::attach::bpf) struct Unwinder {
    search: Option<Search>,
    /// If searches are checked: how many have given the true stack, another, or a marked one.
    checked: Option<[u64; 3]>,
}

/// What the search for a stack pointer needs of the kernel's file. It is empty by default.
#[derive(Default)]
pub struct SearchTables {
    image: Option<Arc<ImageFunctions>>,
    pub(super) checks_search: bool,
}

impl SearchTables {
    /// Empty unless this host hides the stack pointer. With `checks_search`, each is searched for
    /// although the host knows it, and a notice at the end says how well that went.
    pub fn new(kernel: &Kernel, symbols: &Arc<SymbolTable>, checks_search: bool) -> Self {
        let searches = checks_search || is_intel();
        let image = searches.then(|| Arc::new(ImageFunctions::new(kernel, symbols.clone())));
        Self { image, checks_search }
    }
}

impl Unwinder {
    pub(in crate::source::attach::bpf) fn for_each(
        vcpus: &[KvmVcpu],
        shared: &Shared,
        tables: &SearchTables,
    ) -> Vec<Self> {
        let image = tables.image.as_ref().filter(|_| shared.call_graph);
        let new = |vcpu: &KvmVcpu| Self {
            search: image.and_then(|it| {
                Search::new(shared.collector.guest.clone(), shared.bias, it.clone())
            }),
            checked: (tables.checks_search && !vcpu.is_intel).then_some([0; 3]),
        };
        vcpus.iter().map(new).collect()
    }

    pub(in crate::source::attach::bpf) fn capture(
        &mut self,
        recorder: &mut VcpuRecorder<'_>,
        head: &Head,
        state: &mut State<'_>,
    ) -> Option<MissingProgram> {
        let registers = state.cpu.registers;
        let is_needed = !state.cpu.is_user && registers.general[Registers::SP] == 0;
        let Some(search) = self.search.as_mut().filter(|_| is_needed) else {
            return recorder.capture(state);
        };
        let memory = state.memory;
        let memory = memory.through(state.cpu.paging);
        let stack =
            head.stack_start..head.stack_start.saturating_add(STACK_TOP.unsigned_abs().into());
        let found =
            search.find(&memory, registers, if head.stack_start == 0 { 0..0 } else { stack });
        if let Some(counts) = &mut self.checked {
            let (mut real, mut ours) = (Vec::new(), Vec::new());
            search.walk(&memory, registers, head.registers[SP], &mut real);
            let verdict = match found {
                Found::Sure { sp } => {
                    usize::from(!search.walk(&memory, registers, sp, &mut ours) || ours != real)
                }
                _ => 2,
            };
            counts[verdict] += 1;
        }
        let (Found::Sure { sp } | Found::Unsure { sp, .. }) = found else {
            return recorder.capture(state);
        };
        let leaf = recorder.ring.sample.frames.len();
        state.cpu.registers.general[Registers::SP] = sp;
        let missing = recorder.capture(state);
        state.cpu.registers = registers;
        if let Found::Unsure { doubtful, .. } = found {
            let frames = &mut recorder.ring.sample.frames;
            let outer = frames.split_off(frames.len().min(leaf + 1 + doubtful));
            frames.truncate(leaf + 1);
            recorder.push(Frame { address: VirtAddr(0), is_return: false }, false, Some(Code::Gap));
            outer.into_iter().for_each(|it| recorder.ring.sample.push(it));
            recorder.ring.set_cut(true);
        }
        missing
    }

    pub(in crate::source::attach::bpf) fn finish(&self, recorder: &VcpuRecorder<'_>) {
        if let Some([right, wrong, marked]) = self.checked {
            let id = recorder.vcpu.id;
            recorder.notice(format!(
                "searched stacks of vCPU {id}: {right} right, {wrong} wrong, {marked} marked"
            ));
        }
    }
}
