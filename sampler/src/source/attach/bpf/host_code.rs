//! The names of the host's kernel and of the VMM, for the time that a vCPU spends in them.

use std::fs;
use std::path::PathBuf;
use std::sync::OnceLock;

use tprof_introspect::memory::VirtAddr;
use tprof_introspect::unwind::Frame;
use tprof_introspect::user::Program;
use tprof_sys::{BpfSample, Process, ProcessMapping};

use crate::capture::{Code, HostFunction};
use crate::source::attach::AttachError;
use crate::source::attach::vcpu_recorder::VcpuRecorder;

const KERNEL: &str = "[host kernel]";
/// kallsyms has no sizes. Past this, an address is in something that it does not list.
const MAX_FUNCTION_BYTES: u64 = 256 << 10;

pub(super) struct HostCode {
    kallsyms: String,
    /// Each function's address, ascending, and where its line is.
    functions: Vec<(u64, usize)>,
    /// The VMM's code. A file is read at its first sample.
    files: Vec<(ProcessMapping, PathBuf, OnceLock<Option<Program>>)>,
}

impl HostCode {
    pub(super) fn read(vmm: &Process) -> Result<Self, AttachError> {
        let kallsyms = fs::read_to_string("/proc/kallsyms")
            .map_err(|it| AttachError::System("read /proc/kallsyms", it))?;
        let mut at = 0;
        let function = |line: &str| {
            let start = at;
            at += line.len();
            let (address, rest) =
                line.split_once(' ').filter(|it| it.1.starts_with(['t', 'T', 'W']))?;
            Some((
                u64::from_str_radix(address, 16)
                    .ok()
                    .filter(|&it| it != 0 && !rest.contains(" __pfx_"))?,
                start,
            ))
        };
        let mut functions: Vec<_> = kallsyms.split_inclusive('\n').filter_map(function).collect();
        functions.sort_unstable();
        functions.dedup_by_key(|it| it.0);
        if functions.is_empty() {
            return Err(AttachError::Needs(
                "--host-stacks".into(),
                "the addresses in /proc/kallsyms: run this with sudo, and with kernel.kptr_restrict below 2",
            ));
        }
        let mappings =
            vmm.mappings().map_err(|it| AttachError::System("read the VMM's mappings", it))?;
        let file = |it: ProcessMapping| {
            let path = vmm.path_of(&it);
            (it, path, OnceLock::new())
        };
        Ok(Self {
            kallsyms,
            functions,
            files: mappings.into_iter().filter(|it| it.is_code).map(file).collect(),
        })
    }

    /// Starts a sample with the host's frames, and under them the `exit` that has led there.
    pub(super) fn push_frames(
        &self,
        recorder: &mut VcpuRecorder<'_>,
        sample: &BpfSample<'_>,
        exit: Code,
    ) {
        let frame = |depth, address| Frame { address: VirtAddr(address), is_return: depth > 0 };
        for (depth, &address) in sample.host_kernel.iter().enumerate() {
            let frame = frame(depth, address);
            recorder.push(frame, false, Some(Code::Host(self.in_kernel(frame.instruction().0))));
        }
        if let Some(address) = sample.host_user {
            recorder.push(frame(0, address), false, self.in_vmm(address).map(Code::Host));
        }
        recorder.push(frame(0, 0), false, Some(exit));
        recorder.ring.sample.set_on_host();
    }

    fn in_kernel(&self, address: u64) -> HostFunction {
        let after = self.functions.partition_point(|it| it.0 <= address);
        let named = || {
            let (start, line) = *self.functions.get(after.checked_sub(1)?)?;
            let end = self
                .functions
                .get(after)
                .map_or(u64::MAX, |it| it.0)
                .min(start.saturating_add(MAX_FUNCTION_BYTES));
            let mut words = self.kallsyms[line..].lines().next()?.split_whitespace().skip(2);
            let name = words.next().filter(|_| address < end)?.into();
            let object = words.next().map_or(KERNEL.into(), |it| it.replacen('[', "[host ", 1));
            Some(HostFunction { object: object.into(), symbol: Some((start..end, name)) })
        };
        named().unwrap_or_else(|| HostFunction { object: KERNEL.into(), symbol: None })
    }

    fn in_vmm(&self, address: u64) -> Option<HostFunction> {
        let (mapping, path, program) =
            self.files.iter().find(|it| it.0.range.contains(&address))?;
        let named = || {
            let program =
                program.get_or_init(|| Program::parse("", fs::read(path).ok()?)).as_ref()?;
            let linked = program.code_address(address - mapping.range.start + mapping.offset)?;
            let symbol = program.symbols().lookup(linked)?;
            let start = address.wrapping_sub(linked - symbol.start);
            Some((start..start.saturating_add(symbol.size), symbol.name.into()))
        };
        Some(HostFunction { object: mapping.path.as_str().into(), symbol: named() })
    }
}
