//! The program that takes a sample. It only copies: the vCPU's registers from KVM, and from the
//! guest whatever will have changed by the time that we unwind, which is the task and its stacks.
//!
//! The guest chooses every address that is followed here. Each is translated by its own page tables
//! and then looked up among its RAM, so it can have nothing else copied.

use std::mem::offset_of;

use tprof_introspect::os::linux::{StackFields, TaskFields};
use tprof_introspect::paging::TableFormat;
use tprof_sys::bpf::{Instruction, Map};

use super::arch;
use super::assembler::Condition::{
    Above, AnyBit, Below, Equal, NotAbove, SignedAbove, SignedBelow, Unequal,
};
use super::assembler::Register::{self, Frame, R0, R1, R2, R3, R4, R5, R6, R7, R8, R9};
use super::assembler::{Assembler, Helper, Label, number};
use super::record::{Field, Head, PIECE_ROOM, Workspace};
use crate::source::attach::ram::Slot;

const PAGE: i32 = 4096;
/// How much of the top of a stack is copied if its pointer is not known.
pub(super) const STACK_TOP: i32 = 8 << 10;
/// The most that is copied of the stack that is in use, which is the whole of a usual one.
pub(super) const KERNEL_STACK: i32 = 16 << 10;
const USER_STACK: i32 = 24 << 10;
/// Below the stack pointer, where an epilogue's rules may still point.
const RED_ZONE: i32 = 128;
const PIECES: usize = size_of::<Workspace>();

/// An offset in the [`Workspace`].
macro_rules! at {
    ($($path:tt)+) => {
        offset_of!(Workspace, $($path)+)
    };
}

/// What the program depends on.
pub(super) struct Plan<'a> {
    pub(super) workspaces: &'a Map,
    pub(super) outputs: &'a Map,
    pub(super) fields: &'a [Field],
    pub(super) slots: &'a [Slot],
    pub(super) tables: TableFormat,
    pub(super) task: Option<TaskFields>,
    pub(super) copies_stacks: bool,
    /// Whether the guest is wanted also while the host works for it.
    pub(super) copies_in_host: bool,
}

/// Each function keeps the workspace in `R6`, and takes it as its first argument.
struct Builder<'a> {
    code: Assembler,
    plan: &'a Plan<'a>,
    find_in_vmm: Label,
    translate: Label,
    copy: Label,
    copy_range: Label,
}

pub(super) fn build(plan: &Plan<'_>) -> Vec<Instruction> {
    let mut code = Assembler::default();
    let [find_in_vmm, translate, copy, copy_range] = [(); 4].map(|()| code.label());
    let mut it = Builder { code, plan, find_in_vmm, translate, copy, copy_range };
    it.main();
    // The verifier refuses code that is never reached.
    if plan.task.is_some() || plan.copies_stacks {
        it.define_copy_range();
        it.define_copy();
        it.define_translate();
        it.define_find_in_vmm();
    }
    it.code.finish()
}

impl Builder<'_> {
    fn main(&mut self) {
        let (plan, [send, end]) = (self.plan, [(); 2].map(|()| self.code.label()));
        let code = self.code.set(R9, R1).call_helper(Helper::Time).set(R8, R0);
        code.set(R1, R9).call_helper(Helper::Cookie).set(R7, R0).store(Frame, -8, R0);
        code.set_to_map(R1, plan.workspaces).set_sum(R2, Frame, -8).call_helper(Helper::MapLookup);
        code.jump_if(R0, Equal, 0, end).set(R6, R0);
        code.store(R6, at!(head.cookie), R7).store(R6, at!(head.began_ns), R8).store(
            R6,
            at!(page),
            1,
        );
        for cleared in [
            at!(mm),
            at!(user_root),
            at!(head.length),
            at!(head.stack_start),
            at!(head.stack_top),
            at!(head.user_sp),
        ] {
            code.store(R6, cleared, 0);
        }
        code.set(R1, R9)
            .set_sum(R2, R6, at!(head.count))
            .set(R3, 24)
            .call_helper(Helper::EventCount);
        for (index, field) in plan.fields.iter().enumerate() {
            code.load(R3, R6, at!(fields) + 8 * index).unless(R3, Equal, 0, |it| {
                it.set_sum(R1, R6, at!(head) + field.to)
                    .set(R2, number(field.length))
                    .call_helper(Helper::ReadKernel)
            });
        }
        code.load(R1, R6, at!(head.is_nested)).jump_if(R1, Unequal, 0, send);
        if !plan.copies_in_host {
            code.load(R1, R6, at!(head.in_guest)).jump_if(R1, Equal, 0, send);
        }
        if let Some(task) = plan.task {
            self.copy_task(task);
        }
        if plan.copies_stacks {
            self.copy_stacks(plan.task.and_then(|it| it.stacks), send);
        }
        let code = self.code.here(send).load(R5, R6, at!(head.length));
        code.jump_if(R5, Above, number(PIECE_ROOM), end).add(R5, number(size_of::<Head>()));
        code.set(R1, R9).set_to_map(R2, plan.outputs).set_sum(R4, R6, at!(head));
        code.load(R3, R6, at!(head.cookie)).shift_left(R3, 32).shift_right(R3, 32);
        // With a result of 0, perf does not write a sample of its own.
        code.call_helper(Helper::EventOutput).here(end).exit_with(0);
    }

    /// Copies `length` bytes from `offset` past `base`, and leaves their first word in `R0`.
    fn read(&mut self, base: Register, offset: impl TryInto<i32>, length: i32) -> &mut Assembler {
        let code = self.code.set_sum(R2, base, offset).set(R1, R6).set(R3, length);
        code.call(self.copy).load(R0, R6, at!(word))
    }

    /// Copies from `R2` to `R3`, or up to a page that is not mapped, and at most about `most` bytes.
    fn read_range(&mut self, most: i32) -> &mut Assembler {
        self.code.set(R1, R6).set(R4, most / PAGE + 1).call(self.copy_range)
    }

    fn copy_task(&mut self, task: TaskFields) {
        let end = self.code.label();
        self.code.load(R7, R6, at!(task_variable)).jump_if(R7, Equal, 0, end);
        self.read(R7, 0, 8).set(R7, R0).jump_if(R7, Equal, 0, end);
        if let Some(stacks) = task.stacks.filter(|_| self.plan.copies_stacks) {
            let code = self.read(R7, stacks.task_stack, 8);
            code.unless(R0, Equal, 0, |it| it.add(R0, number(stacks.size))).store(
                R6,
                at!(head.stack_top),
                R0,
            );
        }
        self.read(R7, task.task_mm, 8).store(R6, at!(mm), R0);
        for id in task.task_ids {
            self.read(R7, id, 4);
        }
        self.code.set_sum(R2, R7, task.task_name).set_sum(R3, R2, 16);
        self.read_range(PAGE).here(end);
    }

    /// `R7` has the stack pointer, and `R8` the top of the task's stack.
    fn copy_stacks(&mut self, stacks: Option<StackFields>, done: Label) {
        let [known, elsewhere, from_kernel, user] = [(); 4].map(|()| self.code.label());
        arch::load_stack_pointer(&mut self.code, at!(head));
        let code = self.code.load(R8, R6, at!(head.stack_top));
        code.jump_if(R7, SignedAbove, 0, user).jump_if(R7, Unequal, 0, known);
        code.jump_if(R8, Equal, 0, done).set_sum(R7, R8, -STACK_TOP);
        code.load(R2, R6, at!(on_irq_variable)).jump_if(R2, Equal, 0, known);
        self.read(R2, 0, 1).and(R0, 0xff).jump_if(R0, Equal, 0, known).load(
            R2,
            R6,
            at!(irq_top_variable),
        );
        // That variable points to the stack's last word.
        self.read(R2, 0, 8).set_sum(R7, R0, 8 - STACK_TOP);

        let code = self.code.here(known).store(R6, at!(head.stack_start), R7).set(R2, R7);
        code.set(R1, R8).sub(R1, R7).jump_if(
            R1,
            Above,
            number(stacks.map_or(0, |it| it.size)),
            elsewhere,
        );
        code.set(R3, R8);
        self.read_range(KERNEL_STACK - PAGE).jump(from_kernel);
        // Every other stack ends at a page that is not mapped.
        self.code.here(elsewhere).set_sum(R3, R7, KERNEL_STACK);
        self.read_range(KERNEL_STACK - PAGE)
            .jump_if(R8, Equal, 0, done)
            .set_sum(R2, R8, -STACK_TOP)
            .set(R3, R8);
        self.read_range(STACK_TOP - PAGE).here(from_kernel);
        let Some(stacks) = stacks else {
            self.code.here(user);
            return;
        };

        self.read(R8, -number(stacks.user_sp_depth), 8).set(R7, R0);
        arch::lower_user_stack_pointer(&mut self.code, at!(head));
        self.code.here(user).load(R8, R6, at!(mm)).jump_if(R8, Equal, 0, done).store(
            R6,
            at!(head.user_sp),
            R7,
        );
        self.read(R8, stacks.mm_stack_top, 8).store(Frame, -16, R0);
        self.read(R8, stacks.mm_root, 8).set(R2, R0).set(R1, R6);
        let code = self.code.call(self.translate).store(R6, at!(user_root), R0);
        code.set(R1, R7)
            .and(R1, -PAGE)
            .set_sum(R2, R7, -RED_ZONE)
            .unless(R1, Below, R2, |it| it.set(R2, R1));
        // Nothing above the first thread's first frame is needed.
        code.load(R3, Frame, -16)
            .add(R3, 64)
            .unless(R3, Above, R7, |it| it.set_sum(R3, R7, USER_STACK));
        self.read_range(USER_STACK);
    }

    /// Takes the start, the end and the most pages.
    fn define_copy_range(&mut self) {
        let [next, end] = [(); 2].map(|()| self.code.label());
        let code = self.code.here(self.copy_range).set(R6, R1).set(R7, R2).set(R8, R3).set(R9, R4);
        code.here(next).jump_if(R8, NotAbove, R7, end);
        code.set(R1, R6)
            .set(R2, R7)
            .set(R3, R8)
            .sub(R3, R7)
            .call(self.copy)
            .jump_if(R0, Equal, 0, end);
        code.add(R7, R0).sub(R9, 1).jump_if(R9, Unequal, 0, next).here(end).exit_with(0);
    }

    /// Takes an address and a length, adds a piece that ends with its page at the latest, and gives
    /// the length of that, or 0.
    fn define_copy(&mut self) {
        let (failed, translate, find_in_vmm) =
            (self.code.label(), self.translate, self.find_in_vmm);
        let code =
            self.code.here(self.copy).set(R6, R1).set(R7, R2).set(R8, R3).store(R6, at!(word), 0);
        code.set(R9, R7).and(R9, -PAGE).load(R1, R6, at!(page)).unless(R1, Equal, R9, |it| {
            it.store(R6, at!(page), R9).set(R1, R6).set(R2, R9).call(translate);
            it.set(R1, R0).call(find_in_vmm).store(R6, at!(page_in_vmm), R0)
        });
        code.load(R3, R6, at!(page_in_vmm)).jump_if(R3, Equal, 0, failed);
        code.set(R2, R7).and(R2, PAGE - 1).add(R3, R2);
        code.set(R1, PAGE)
            .sub(R1, R2)
            .unless(R8, NotAbove, R1, |it| it.set(R8, R1))
            .jump_if(R8, Above, PAGE, failed);
        code.load(R9, R6, at!(head.length))
            .jump_if(R9, Above, number(PIECE_ROOM) - PAGE - 16, failed)
            .add(R9, R6);
        code.store(R9, PIECES, R7).store(R9, PIECES + 8, R8);
        code.set_sum(R1, R9, PIECES + 16)
            .set(R2, R8)
            .call_helper(Helper::ReadUser)
            .jump_if(R0, Unequal, 0, failed);
        code.load(R1, R9, PIECES + 16).store(R6, at!(word), R1);
        code.set_sum(R1, R8, 16 + 7).and(R1, -8).load(R2, R6, at!(head.length)).add(R2, R1).store(
            R6,
            at!(head.length),
            R2,
        );
        // By way of memory, so that the verifier does not follow each length on its own.
        code.load(R0, R9, PIECES + 8).exit_with(R0).here(failed).exit_with(0);
    }

    /// Takes a virtual address, and gives the physical one, or -1.
    fn define_translate(&mut self) {
        let (tables, [found, failed]) = (&self.plan.tables, [(); 2].map(|()| self.code.label()));
        let code = self.code.here(self.translate).set(R7, R2).set_wide(R8, tables.root);
        code.unless(R7, SignedBelow, 0, |it| it.load(R8, R1, at!(user_root)));
        for bits in &tables.levels {
            code.set(R1, R7).shift_right(R1, number(bits.start)).and(R1, (1 << bits.len()) - 1);
            code.shift_left(R1, 3).add(R1, R8).call(self.find_in_vmm).set(R3, R0);
            // A read that fails gives zeros.
            code.set_sum(R1, Frame, -8)
                .set(R2, 8)
                .call_helper(Helper::ReadUser)
                .load(R2, Frame, -8);
            code.set(R1, R2).and(R1, 1).jump_if(R1, Equal, 0, failed);
            code.set_wide(R8, tables.frame).and(R8, R2).set_wide(R9, (1 << bits.start) - 1);
            match tables.large_page {
                _ if Some(bits) == tables.levels.last() => break,
                (bit, true) => code.jump_if(R2, AnyBit, 1 << bit, found),
                (bit, false) => code.and(R2, 1 << bit).jump_if(R2, Equal, 0, found),
            };
        }
        code.here(found).and(R7, R9).or(R8, R9).sub(R8, R9).or(R8, R7).exit_with(R8);
        code.here(failed).exit_with(-1);
    }

    /// Takes a physical address alone, and gives the VMM's, or 0.
    fn define_find_in_vmm(&mut self) {
        let code = self.code.here(self.find_in_vmm);
        for Slot { guest, host } in self.plan.slots {
            code.set(R0, R1)
                .set_wide(R2, guest.start)
                .sub(R0, R2)
                .set_wide(R2, guest.end - guest.start - 1);
            code.unless(R0, Above, R2, |it| it.set_wide(R2, *host).add(R0, R2).exit_with(R0));
        }
        code.exit_with(0);
    }
}
