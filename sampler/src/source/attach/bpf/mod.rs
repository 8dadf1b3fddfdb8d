//! Samples inside the host's kernel, so that a vCPU never leaves KVM.
//!
//! At each overflow of a perf event on the vCPU's thread, a [`program`] copies the registers, the
//! task and the stacks to a ring. A [`Source`] then unwinds the copy.

#[cfg_attr(target_arch = "aarch64", path = "aarch64.rs")]
#[cfg_attr(target_arch = "x86_64", path = "x86_64/mod.rs")]
mod arch;
mod assembler;
mod counter;
mod host;
mod host_code;
mod program;
mod record;
mod source;

use std::sync::Arc;

use tprof_introspect::paging::AddressSpace;
use tprof_sys::bpf::{Map, Program, ProgramKind};
use tprof_sys::{BpfOutput, Process};
use zerocopy::{FromZeros, IntoBytes};

pub use self::arch::SearchTables;
use self::counter::EventCounter;
pub(super) use self::host::HostKernel;
use self::host::refusal;
use self::host_code::HostCode;
use self::program::Plan;
use self::record::{PIECE_ROOM, Workspace};
pub(super) use self::source::Source;
use super::ram::{OwnRam, Ram};
use super::target::{Found, RunningVcpu};
use super::{AttachError, Shared, Vm};

pub(super) struct Access {
    vcpus: Vec<arch::KvmVcpu>,
    outputs: Vec<BpfOutput>,
    host_stacks: bool,
}

/// Fails if this host, or our rights, do not allow the method.
pub(super) fn open_host(host_stacks: bool) -> Result<HostKernel, AttachError> {
    arch::check_host(host_stacks).and_then(|()| HostKernel::open())
}

pub(super) fn open(
    host: &HostKernel,
    vm: &Vm,
    process: &Process,
    own: Option<&OwnRam>,
    host_stacks: bool,
) -> Result<(Found, Access), AttachError> {
    let (mut records, mut vcpus, mut outputs) = (Vec::new(), Vec::new(), Vec::new());
    // A borrowed descriptor keeps its vCPU's record alive.
    let borrowed: Result<Vec<_>, _> =
        vm.vcpus.iter().map(|it| process.borrow(it.descriptors[0])).collect();
    let borrowed = borrowed.map_err(AttachError::of_process(vm.pid))?;
    for (file, descriptor) in vm.vcpus.iter().zip(&borrowed) {
        let record = host.vcpu(descriptor)?;
        let Ok(thread) = process.thread(host.thread(record)?) else { continue };
        outputs.push(BpfOutput::open(thread.id, host_stacks, vm.cpus()).map_err(refusal)?);
        vcpus.push(RunningVcpu { id: file.id, thread });
        records.push(record);
    }
    let mappings = process.mappings().map_err(AttachError::of_process(vm.pid))?;
    let mut slots = host.slots(*records.first().ok_or(AttachError::NotRunning)?)?;
    slots.retain(|it| it.is_in(&mappings));
    let describe = |(index, &record)| arch::KvmVcpu::read(host, record, index == 0, host_stacks);
    let described = records.iter().enumerate().map(describe).collect::<Result<Vec<_>, _>>()?;
    let linux = arch::find_kernel(&Ram::new(process, &slots, own), &slots, &described)?;
    let (paging, in_kernel) =
        linux.ok_or(AttachError::NoBpf("it serves only a running 64-bit Linux".to_owned()))?;
    Ok((
        Found { vcpus, slots, paging, in_kernel },
        Access { vcpus: described, outputs, host_stacks },
    ))
}

impl Access {
    /// Loads the program, and attaches it to events that are still switched off.
    pub(super) fn start(
        self,
        shared: &Shared,
        tables: &SearchTables,
    ) -> Result<Vec<Source>, AttachError> {
        let Self { mut vcpus, outputs, host_stacks } = self;
        let (found, layout) = (&shared.found, shared.collector.guest.os.layout());
        let ram = shared.ram();
        let memory = AddressSpace::new(&ram, found.paging);
        let count = u32::try_from(vcpus.len()).unwrap_or(0);
        let workspaces = Map::array(count, size_of::<Workspace>() + PIECE_ROOM).map_err(refusal)?;
        for (index, (kvm, vcpu)) in (0..).zip(vcpus.iter_mut().zip(&found.vcpus)) {
            let mut workspace = Workspace::new_zeroed();
            kvm.prepare(&mut workspace.head, tables);
            kvm.find_per_cpu_base(layout, &memory, shared.bias, vcpu.id);
            workspace.fields.iter_mut().zip(&kvm.fields).for_each(|(to, it)| *to = it.from);
            let variables = kvm
                .per_cpu_base
                .and_then(|it| layout?.cpu_variables(shared.bias, it))
                .unwrap_or_default();
            workspace.task_variable = variables.task;
            [workspace.irq_top_variable, workspace.on_irq_variable] =
                variables.irq_stack.unwrap_or_default();
            workspaces.set(index, workspace.as_bytes()).map_err(refusal)?;
        }
        let events: Vec<_> = outputs.iter().map(BpfOutput::event).collect();
        let output_map = Arc::new(Map::of_events(&events).map_err(refusal)?);
        let plan = Plan {
            workspaces: &workspaces,
            outputs: &output_map,
            fields: &vcpus[0].fields,
            slots: &found.slots,
            tables: found.paging.format().ok_or(AttachError::Ended)?,
            task: layout.and_then(|it| it.task_fields()),
            copies_stacks: shared.call_graph,
            copies_in_host: host_stacks
                || shared.collector.sources.iter().any(|it| it.counts_only_the_guest()),
        };
        let program =
            Program::load(ProgramKind::PerfEvent, &program::build(&plan)).map_err(refusal)?;
        let host_code =
            host_stacks.then(|| HostCode::read(&shared.process)).transpose()?.map(Arc::new);
        let unwinders = arch::Unwinder::for_each(&vcpus, shared, tables);
        let parts = vcpus.into_iter().zip(outputs).zip(unwinders).zip(&found.vcpus);
        let source = |(index, (((kvm, output), unwinder), vcpu)): (
            u64,
            (((arch::KvmVcpu, _), _), &RunningVcpu),
        )| {
            let sources = (0_u64..).zip(&shared.collector.sources);
            let open = |(event, source)| {
                EventCounter::open(
                    source,
                    vcpu.thread.id,
                    host_stacks,
                    &program,
                    event << 32 | index,
                )
            };
            let counters = sources.map(open).collect::<Result<_, _>>().map_err(refusal)?;
            let variables = kvm.per_cpu_base.and_then(|it| layout?.cpu_variables(shared.bias, it));
            Ok(Source {
                task_variable: variables.map_or(0, |it| it.task),
                kvm,
                unwinder,
                counters,
                output,
                _outputs: output_map.clone(),
                host_code: host_code.clone(),
            })
        };
        (0..).zip(parts).map(source).collect()
    }
}
