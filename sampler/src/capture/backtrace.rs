//! A vCPU's stack as a plain value, outside any profile.

use serde::{Deserialize, Serialize};
use tprof_introspect::memory::VirtualMemory;
use tprof_introspect::os::linux::Module;
use tprof_introspect::symbols::SymbolTable;
use tprof_introspect::unwind::Frame;
use tprof_profile::Object;

use super::{
    Capturer, Code, FrameSink, Guest, ObjectId, RawTask, TABLE_BYTES, Vcpu, guest_string,
    module_functions, table_bytes,
};

/// Where a vCPU is. Its strings come from the guest.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Backtrace {
    /// The running task's name and thread id, if those are known.
    pub task: Option<(String, u32)>,
    /// Innermost first.
    pub frames: Vec<BacktraceFrame>,
    /// Whether there are more frames, which could not be found.
    pub is_cut: bool,
}

/// One frame of a [`Backtrace`].
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct BacktraceFrame {
    /// Where the code was interrupted, or will return to.
    pub address: u64,
    /// How far its object is from where it was linked.
    pub bias: u64,
    /// A link-time address within the instruction that it was running.
    pub lookup_address: u64,
    /// In a module or a BPF program, which have no file: the function and its link-time start.
    pub symbol: Option<(String, u64)>,
    object: Option<ObjectId>,
}

impl BacktraceFrame {
    /// The object that it is in, if that is known.
    pub fn object(&self) -> Option<Object> {
        self.object.clone().map(ObjectId::into_record)
    }
}

impl Backtrace {
    /// Walks the stack of `cpu`, even if it is halted. Unlike a sample, this allocates.
    pub fn of(guest: &Guest, cpu: &mut impl Vcpu) -> Self {
        let mut builder = Builder::new(guest);
        Capturer::new(guest, true).capture(cpu, &mut builder);
        builder.backtrace
    }
}

pub(super) struct Builder<'a> {
    guest: &'a Guest,
    pub(super) backtrace: Backtrace,
    /// The modules whose symbols have been read.
    modules: Vec<(Module, SymbolTable)>,
}

impl<'a> Builder<'a> {
    pub(super) fn new(guest: &'a Guest) -> Self {
        Self { guest, backtrace: Backtrace::default(), modules: Vec::new() }
    }

    fn symbols(&mut self, module: Module, memory: &impl VirtualMemory) -> Option<&SymbolTable> {
        if let Some(index) = self.modules.iter().position(|it| it.0 == module) {
            return Some(&self.modules[index].1);
        }
        let held: usize = self.modules.iter().map(|it| table_bytes(&it.0)).sum();
        if table_bytes(&module) > TABLE_BYTES - held {
            return None;
        }
        let symbols = module_functions(&module, memory);
        self.modules.push((module, symbols));
        self.modules.last().map(|it| &it.1)
    }
}

impl FrameSink for Builder<'_> {
    fn push(&mut self, frame: Frame, _: bool, code: Option<Code>, memory: &impl VirtualMemory) {
        let (object, bias) = code.as_ref().map(|code| self.guest.object_of(code)).unzip();
        let (address, bias) = (frame.address.0, bias.unwrap_or(0));
        let lookup_address = frame.instruction().0.wrapping_sub(bias);
        let symbol = match code {
            Some(Code::Module(module)) => (self.symbols(module, memory))
                .and_then(|table| table.lookup(lookup_address))
                .map(|it| (it.name.to_owned(), it.start)),
            Some(Code::Bpf(program)) => Some((guest_string(&program.name), 0)),
            _ => None,
        };
        let frame = BacktraceFrame { address, bias, lookup_address, symbol, object };
        self.backtrace.frames.push(frame);
    }

    fn set_task(&mut self, task: Option<RawTask>) {
        let task = task.map(|it| (guest_string(&it.comm), it.tid));
        self.backtrace.task = task.filter(|(name, _)| !name.is_empty());
    }

    fn set_cut(&mut self, is_cut: bool) {
        self.backtrace.is_cut = is_cut;
    }
}
