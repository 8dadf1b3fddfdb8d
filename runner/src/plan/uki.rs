//! Makes a run of a UKI into that of the kernel in it, with the options that the UKI stands for.

use tprof_introspect::image::Uki;

use crate::Options;

/// A UKI's are for another machine, and would hide our console or the end of a panic.
const OURS: [&str; 5] = ["console", "earlycon", "earlyprintk", "panic", "reboot"];
/// These would keep the built-in init from running.
const AGAINST_BUILT_IN_INIT: [&str; 2] = ["rdinit", "lockdown"];
/// These start the UKI's own system, which a command takes the place of.
const FOR_ITS_SYSTEM: [&str; 6] = ["root", "rootflags", "rootfstype", "ro", "rw", "init"];

/// The user's options with the UKI's added, and its initrd if that is to be used.
///
/// A command runs without that initrd, which would take the place of the host's software.
pub(super) fn options<'a>(uki: &Uki<'a>, options: &Options) -> (Options, Option<&'a [u8]>) {
    let mut options = options.clone();
    let has_command = !options.payload.command.is_empty();
    let uses_initrd = !has_command && options.initrd.is_none() && !uki.initrd.is_empty();
    if uses_initrd {
        options.initrd.clone_from(&options.kernel);
    }
    let own = String::from_utf8_lossy(uki.command_line);
    let line = command_line(&own, &options);
    options.append = Some(line).filter(|it| !it.is_empty());
    (options, uses_initrd.then_some(uki.initrd))
}

/// What is kept of the UKI's `own` line, and then `--append`. In each, what follows `--` is for
/// init, so those parts come last.
fn command_line(own: &str, options: &Options) -> String {
    let (mut kernel, mut init) = split(own);
    let (more, more_init) = split(options.append.as_deref().unwrap_or_default());
    let has_command = !options.payload.command.is_empty();
    let has_built_in_init = has_command || options.initrd.is_none();
    kernel.retain(|word| {
        let key = word.trim_start_matches('"').split('=').next().unwrap_or_default();
        !(OURS.contains(&key)
            || has_built_in_init && AGAINST_BUILT_IN_INIT.contains(&key)
            || has_command && FOR_ITS_SYSTEM.contains(&key))
    });
    if has_command {
        init.clear();
    }
    let separator = (init.len() + more_init.len() > 0).then(|| "--".to_owned());
    [kernel, more, Vec::from_iter(separator), init, more_init].concat().join(" ")
}

/// The words before `--` and those after it. As in Linux, double quotes protect spaces.
fn split(line: &str) -> (Vec<String>, Vec<String>) {
    let mut is_quoted = false;
    let words = line.split(|it: char| {
        is_quoted ^= it == '"';
        it.is_ascii_whitespace() && !is_quoted
    });
    // A quote that is left open would take in the words that we add.
    let closed = |it: &str| it.to_owned() + &"\"".repeat(it.matches('"').count() % 2);
    let mut words = words.filter(|it| !it.is_empty()).map(closed);
    (words.by_ref().take_while(|it| it != "--").collect(), words.collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    const OWN: &str = "root=UUID=1 ro console=tty0 x=\"a panic=1\" panic=0 rdinit=/i -- single\n";

    /// The command line, and whether the UKI's initrd is used.
    fn plan(own: &str, append: &str, change: fn(&mut Options)) -> (String, bool) {
        let (kernel, append) = (Some("uki".into()), Some(append.to_owned()));
        let mut given = Options { kernel, append, ..Options::default() };
        change(&mut given);
        let uki = Uki { linux: &[], initrd: b"initrd", command_line: own.as_bytes() };
        let (options, initrd) = options(&uki, &given);
        assert_eq!(options.initrd, initrd.map_or(given.initrd, |_| given.kernel));
        (options.append.unwrap(), initrd.is_some())
    }

    #[test]
    fn appended_words_follow_the_ukis_and_those_for_init_come_last() {
        let line = "root=UUID=1 ro x=\"a panic=1\" rdinit=/i panic=5 -- single more";
        assert_eq!(plan(OWN, "panic=5 -- more", |_| {}), (line.to_owned(), true));
    }

    #[test]
    fn the_users_initrd_replaces_the_ukis() {
        let planned = plan("x=\"open", "y", |it| it.initrd = Some("mine".into()));
        assert_eq!(planned, ("x=\"open\" y".to_owned(), false));
    }

    #[test]
    fn a_command_leaves_out_the_ukis_system_and_keeps_the_users_root() {
        let planned = plan(OWN, "root=/dev/vda", |it| it.payload.command = vec!["true".into()]);
        assert_eq!(planned, ("x=\"a panic=1\" root=/dev/vda".to_owned(), false));
    }
}
