//! The parts of an event's name: `instructions/interrupts:k` is an event, what it counts apart, and
//! a mode.

/// Work that an exact profile of a command keeps out of the command's own count, because it varies
/// from run to run. Each kind has an event of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Apart {
    /// Interrupts' handlers.
    Interrupts,
    /// Tasks that are not the command's.
    OtherTasks,
}

impl Apart {
    /// Every kind.
    pub const ALL: [Self; 2] = [Self::Interrupts, Self::OtherTasks];

    /// The name of the event that counts this part of `event`. A mode stays at the end.
    pub fn name_for(self, event: &str) -> String {
        let (name, mode) = event.split_at(without_mode(event).len());
        format!("{name}{}{mode}", self.suffix())
    }

    /// What the event of this `name` counts apart, if anything.
    pub fn of(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|apart| without_mode(name).ends_with(apart.suffix()))
    }

    fn suffix(self) -> &'static str {
        match self {
            Self::Interrupts => "/interrupts",
            Self::OtherTasks => "/other-tasks",
        }
    }
}

/// An event's `name` without its `:u` or `:k`.
pub fn without_mode(name: &str) -> &str {
    name.strip_suffix(":u").or(name.strip_suffix(":k")).unwrap_or(name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_suffix_goes_before_the_mode_and_is_found_there() {
        for (apart, event, name) in [
            (Apart::Interrupts, "instructions", "instructions/interrupts"),
            (Apart::OtherTasks, "calls:k", "calls/other-tasks:k"),
        ] {
            assert_eq!(apart.name_for(event), name);
            assert_eq!([name, event].map(Apart::of), [Some(apart), None]);
        }
        assert_eq!(Apart::of("interrupts"), None);
    }
}
