//! Man pages and shell completions, made from the arguments' definitions.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use clap::Command;
use clap_complete::Shell;
use clap_mangen::Man;

use crate::{report, terminal};

/// Prints the script that completes `command` in `shell`.
pub fn completions(mut command: Command, shell: Shell) -> Result<()> {
    // The generators panic if they cannot write.
    let mut script = Vec::new();
    let name = command.get_name().to_owned();
    clap_complete::generate(shell, &mut command, &name, &mut script);
    // clap_complete 4.6 spells the hyphen in a program's name one way where its bash script sets
    // the subcommand and another where it matches it, so no subcommand's flags would complete.
    let (set, matched) = (name.replace('-', "__"), name.replace('-', "__subcmd__"));
    let script = String::from_utf8(script)?.replace(&matched, &set);
    terminal::print(script.as_bytes()).context("cannot write the script")
}

/// Writes a page for `command`, and one for each subcommand, into `folder`.
pub fn pages(command: Command, folder: &Path) -> Result<()> {
    fs::create_dir_all(folder)
        .with_context(|| format!("cannot write man pages into {}", folder.display()))?;
    let mut command = command.disable_help_subcommand(true);
    command.build();
    for command in command.get_subcommands().chain([&command]) {
        let page = Man::new(command.clone());
        report::write_report(Some(&folder.join(page.get_filename())), |out| page.render(out))?;
    }
    Ok(())
}
