//! What each instruction does (Intel SDM volume 2). A flag that the manual leaves undefined gets
//! whatever value is cheapest.
//!
//! Each function reads all that it needs and makes its one write to memory before it changes a
//! register, so that it can decline at any `?`.

mod arithmetic;
mod bits;
mod control;
mod data;
mod string;
mod system;
mod vector;

use iced_x86::{Instruction, Register};

use super::op::{Handler, Op};

/// `None` if the instruction is left to KVM.
pub(super) fn handler(it: &Instruction, op: &mut Op) -> Option<Handler> {
    let registers = || (0..it.op_count()).map(|index| it.op_register(index));
    let is_general = |register: Register| register == Register::None || register.is_gpr();
    if it.is_string_instruction() {
        string::handler(it, op)
    } else if registers().any(Register::is_vector_register) || vector::has_no_operand(it) {
        registers().all(|it| is_general(it) || it.is_vector_register()).then_some(())?;
        vector::handler(it, op)
    } else if registers().all(is_general) {
        [data::handler, arithmetic::handler, bits::handler, control::handler, system::handler]
            .into_iter()
            .find_map(|handler| handler(it, op))
    } else {
        system::read_special_register(it, op)
    }
}
