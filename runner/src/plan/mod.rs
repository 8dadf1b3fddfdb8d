//! Turns options into a job, finding every fault that can be found without a boot.

mod arch;
mod boot;
mod deferred;
mod disk;
mod shares;
mod storage;
mod transport;
mod uki;

use std::env;
use std::path::Path;

use tprof_guest_images::{DEMO, INIT_PATH, protocol};
use tprof_introspect::Arch;
use tprof_introspect::image::{Kernel, Uki};
use tprof_introspect::os::OsKind;
use tprof_machine::{Config, Protocol};
use tprof_sampler::{SearchTables, Settings};
use tprof_vpmu::{Choice, Journal};

pub(crate) use self::deferred::DeferredFiles;
pub(crate) use self::disk::OpenDisks;
pub(crate) use self::shares::SharedFiles;
use crate::image::Image;
use crate::link::window::Window;
use crate::link::{Init, Job};
use crate::pmu_journal;
use crate::{Accel, Error, Options, Recording, When, why_not_kvm};

const MIB: u64 = 1 << 20;
pub(crate) const MAX_FILE: u64 = 2048 * MIB;
const DEFAULT_MEMORY: u64 = 512 * MIB;
/// For tests: set, it makes exact counting single-step every instruction.
const STEP_VARIABLE: &str = "TPROF_VMM_STEP";

/// A job, and what the supervisor keeps of its kernel.
pub(crate) struct Plan {
    pub(crate) job: Job,
    pub(crate) image: Image,
    /// Present if the job has no guest info.
    pub(crate) deferred: Option<DeferredFiles>,
    pub(crate) shared: Option<SharedFiles>,
    /// What the user should know before the boot.
    pub(crate) notices: Vec<String>,
}

impl Plan {
    pub(crate) fn new(options: &Options) -> Result<Self, Error> {
        let path = options.kernel.as_deref().unwrap_or(Path::new("demo"));
        let file =
            if options.kernel.is_some() { read("read the kernel", path)? } else { DEMO.into() };
        match Uki::parse(&file).map_err(|cause| Error::Image(path.into(), cause))? {
            Some(uki) => {
                let (options, initrd) = uki::options(&uki, options);
                Self::of_kernel(&options, path, uki.linux.to_vec(), initrd)
            }
            None => Self::of_kernel(options, path, file, None),
        }
    }

    /// `file` is the kernel from `path`, and `initrd` is that of the options, if it has been read.
    fn of_kernel(
        options: &Options,
        path: &Path,
        file: Vec<u8>,
        initrd: Option<&[u8]>,
    ) -> Result<Self, Error> {
        let journal = pmu_journal::journal(options)?;
        let image_error = |cause| Error::Image(path.into(), cause);
        let is_unprofiled = options.recording.is_none()
            && journal == Journal::default()
            && !options.payload.command.is_empty();
        let skimmed = (is_unprofiled && may_skim(options)).then(|| Kernel::parse_header(&file));
        let skimmed = skimmed.transpose().map_err(image_error)?.flatten();
        let unread = skimmed.is_some().then(|| (path.to_owned(), file.clone()));
        let kernel = skimmed.map_or_else(|| Kernel::parse(&file), Ok).map_err(image_error)?;
        let protocol = boot::protocol(&kernel, options.boot).map_err(image_error)?;
        arch::check(protocol, &options.pmu)?;
        let init = choose_init(options, protocol)?;
        let disks = disk::open(&options.disks)?;
        let transport = transport::choose(options, &kernel)?;
        let target = protocol.os().takes_initramfs().then(|| arch::target(protocol)).transpose()?;
        let (storage, shared) = match &target {
            Some(target) => storage::plan(options, &kernel, target, transport, &disks)?,
            None => Default::default(),
        };
        // Given a root on disk and no command, the built-in init hands over to the disk's.
        let packs_init = init != Init::Own;
        let init = if init == Init::PowerOff && storage.root.is_some() { Init::Own } else { init };

        let mut image = Image::new(path, kernel, &options.symbols)?;

        let mut sampling =
            options.recording.as_ref().map(|it| sampling(it, &image, init)).transpose()?;

        let mut machine = Config::new(protocol, image.kernel.bytes_to_load(file), 0);
        machine.code = image.kernel.code_in_file();
        machine.cpus = options.cpus.unwrap_or(1);
        machine.pin = pin(&options.pin)?;
        machine.pmu = pmu(&options.pmu, image.kernel.os());
        machine.transport = transport;
        machine.journal = journal;
        machine.interprets = env::var_os(STEP_VARIABLE).is_none_or(|it| it.is_empty());
        machine.has_polled_console = protocol.os().is_bare();
        machine.modules = boot::modules(options, protocol)?;
        let mut notices = Vec::new();
        if let Some(target) = &target {
            machine.initrd = initrd.map_or_else(|| own_initrd(options), |it| Ok(it.to_vec()))?;
            for root in target.software_root().into_iter().chain([Path::new("/")]) {
                image.debug_files.add_root(root);
            }
            if packs_init {
                let packed = options.payload.pack_for(target, &storage)?;
                append_archive(&mut machine.initrd, packed.archive);
                image.add_origins(packed.programs);
                notices = packed.notices;
            }
        } else if !boot::takes_modules(protocol) {
            machine.initrd = own_initrd(options)?;
        }
        machine.disks = disks;
        machine.arguments = arguments(options, protocol, &image.name, init, packs_init);
        machine.mailbox = packs_init.then_some(protocol::PORT);
        machine.memory = memory(options.memory, &image.kernel, &machine)?;
        machine.check()?;
        let window = window(options, init)?;
        // A profile of the boot shows the decompressor too, and `run` may be a test of it.
        let profiles_command =
            sampling.is_some() && init == Init::Command && window.excludes_boot();
        if profiles_command && protocol == Protocol::BzImage {
            boot::skip_decompressor(&mut machine, &image.kernel);
        }

        let (guest_info, deferred) = if is_unprofiled {
            (None, Some(DeferredFiles { kernel: unread, initrd: machine.initrd.clone() }))
        } else {
            if protocol.os().takes_initramfs() {
                image.add_initrd(&machine.initrd)?;
            }
            (Some(image.describe()), None)
        };
        if let Some((settings, guest)) = sampling.as_mut().zip(guest_info.as_ref()) {
            settings.adapt_to(guest.os())?;
        }
        let (shares_files, confinement) = (shared.is_some(), options.confinement);
        let search_tables = match sampling.as_ref().is_some_and(|it| it.uses_bpf) {
            true => SearchTables::new(&image.kernel, &image.symbols, false),
            false => SearchTables::default(),
        };
        let job = Job {
            machine,
            init,
            shares_files,
            guest_info,
            search_tables,
            window,
            sampling,
            confinement,
        };
        Ok(Self { job, image, deferred, shared, notices })
    }
}

/// Whether it is enough to read the kernel's header for now. Symbol files and disk drivers are
/// checked against its symbols. And on the emulated host, the guest would take long to find that
/// its payload is corrupt.
fn may_skim(options: &Options) -> bool {
    let needs_symbols =
        !options.symbols.is_empty() || !options.disks.is_empty() || options.modules.is_some();
    !needs_symbols && options.accel != Some(Accel::Emulated) && why_not_kvm(OsKind::Linux).is_none()
}

/// The PMU that was `asked` for, in a CPU that the guest's driver will take.
fn pmu(asked: &Choice, os: OsKind) -> Choice {
    match asked {
        Choice::Model(spec) if os.chooses_pmu_by_model() => {
            spec.in_real_cpu().map_or_else(|| asked.clone(), Choice::Model)
        }
        _ => asked.clone(),
    }
}

fn pin(cores: &[usize]) -> Result<Vec<usize>, Error> {
    let allowed = rustix::thread::sched_getaffinity(None).ok();
    match cores.iter().find(|&&core| allowed.is_some_and(|it| !it.is_set(core))) {
        Some(core) => Err(Error::Refused(format!("--pin: we may not run on a core {core}"))),
        None => Ok(cores.to_vec()),
    }
}

fn sampling(recording: &Recording, image: &Image, init: Init) -> Result<Settings, Error> {
    let mut settings = recording.settings.clone();
    if settings.uses_bpf {
        check_bpf(recording, image, init)?;
    }
    settings.start_on = recording.start_on.as_ref().and_then(When::symbol);
    settings.stop_on = recording.stop_on.as_ref().and_then(When::symbol);
    settings.is_of_command = init == Init::Command;
    settings.resolve(&image.kernel, &image.symbols)?;
    Ok(settings)
}

/// BPF finds its way through a Linux that has booted, and sets no breakpoint.
fn check_bpf(recording: &Recording, image: &Image, init: Init) -> Result<(), Error> {
    let mut triggers = [&recording.start_on, &recording.stop_on].into_iter().flatten();
    let why = if init != Init::Command || image.kernel.arch() == Arch::Arm {
        "needs a 64-bit Linux and a command; a guest with its own init can be attached to"
    } else if triggers.any(|it| !matches!(it, When::After(_))) {
        "takes only seconds for --start-on and --stop-on"
    } else {
        return Ok(());
    };
    Err(Error::Refused(format!("--method bpf {why}")))
}

fn window(options: &Options, init: Init) -> Result<Window, Error> {
    let recording = options.recording.as_ref();
    let (start, stop) =
        recording.map_or((None, None), |it| (it.start_on.as_ref(), it.stop_on.as_ref()));
    match (start, stop) {
        (_, Some(When::Boot)) if init == Init::Own => Err(Error::Refused(
            "--stop-on boot needs the built-in init; use --stop-on console:REGEX".to_owned(),
        )),
        (Some(When::After(start)), Some(When::After(stop))) if stop <= start => {
            Err(Error::Refused("--stop-on must come after --start-on".to_owned()))
        }
        (Some(When::Symbol(start)), Some(When::Symbol(stop))) if stop == start => Err(
            Error::Refused("--start-on and --stop-on name one function; try --within".to_owned()),
        ),
        _ => Ok(Window::new(start, stop, init == Init::Command)),
    }
}

fn read(verb: &'static str, path: &Path) -> Result<Vec<u8>, Error> {
    tprof_introspect::image::file::read(path, MAX_FILE).map_err(Error::file(verb, path))
}

fn choose_init(options: &Options, protocol: Protocol) -> Result<Init, Error> {
    let payload = &options.payload;
    let has_command = !payload.command.is_empty();
    let for_command = [
        ("--copy-in", !payload.copy_in.is_empty()),
        ("--copy-out", !payload.copy_out.is_empty()),
        ("--share", !options.shares.is_empty()),
        ("--env", !payload.env.is_empty()),
        ("--workdir", payload.workdir.is_some()),
        ("--tty", payload.tty.is_some()),
    ];
    let for_linux = [
        ("a command", has_command),
        ("--initrd", options.initrd.is_some() && !boot::takes_initrd(protocol)),
        ("--disk", options.kernel.is_none() && !options.disks.is_empty()),
        ("--modules", options.modules.is_some()),
    ];
    let first = |flags: &[(&'static str, bool)]| flags.iter().find(|it| it.1).map(|it| it.0);
    if !protocol.os().takes_initramfs()
        && let Some(flag) = first(&for_linux)
    {
        let guest = options.kernel.as_deref().unwrap_or(Path::new("the demo guest")).display();
        return Err(Error::Refused(format!(
            "{flag} needs a Linux kernel, and {guest} is none; name one with --kernel"
        )));
    }
    if !has_command && let Some(flag) = first(&for_command) {
        return Err(Error::Refused(format!("{flag} is for a command; give one after --")));
    }
    Ok(match has_command {
        true => Init::Command,
        false if protocol.os().takes_initramfs() && options.initrd.is_none() => Init::PowerOff,
        false => Init::Own,
    })
}

fn own_initrd(options: &Options) -> Result<Vec<u8>, Error> {
    let Some(path) = &options.initrd else { return Ok(Vec::new()) };
    let file = read("read the initrd", path)?;
    let uki = Uki::parse(&file).map_err(|cause| Error::Image(path.clone(), cause))?;
    let initrd = uki.map(|it| it.initrd.to_vec()).unwrap_or(file);
    if initrd.is_empty() {
        return Err(Error::Refused(format!("the initrd {} is empty", path.display())));
    }
    Ok(initrd)
}

/// Linux unpacks archives that follow each other, each over the last.
fn append_archive(initrd: &mut Vec<u8>, archive: Vec<u8>) {
    // lz4's legacy format has no end mark, and Linux takes a zero length for one.
    initrd.resize((initrd.len() + 4).next_multiple_of(4), 0);
    initrd.extend(archive);
}

fn arguments(
    options: &Options,
    protocol: Protocol,
    kernel_name: &str,
    init: Init,
    packs_init: bool,
) -> String {
    let triggers = options.recording.iter().flat_map(|it| [&it.start_on, &it.stop_on]);
    let reads_console = triggers.flatten().any(|it| matches!(it, When::Console(_)))
        || !(options.pass_on.is_empty() && options.fail_on.is_empty());
    let kernel_name = boot::one_word(kernel_name);
    let rdinit = format!("rdinit={INIT_PATH}");
    let words = [
        (protocol == Protocol::Multiboot).then_some(kernel_name.as_str()),
        protocol.os().default_arguments(protocol.arch()),
        // Each byte on the console is two exits: messages that nobody sees would slow the boot.
        (init != Init::Own && options.console.is_none() && !reads_console).then_some("quiet"),
        packs_init.then_some(rdinit.as_str()),
        options.append.as_deref(),
    ];
    words.into_iter().flatten().collect::<Vec<_>>().join(" ")
}

fn memory(asked: Option<u64>, kernel: &Kernel, machine: &Config) -> Result<u64, Error> {
    let (cpus, initrd) = (u64::from(machine.cpus), machine.initrd.len() as u64);
    let modules: u64 = machine.modules.iter().map(|it| it.bytes.len() as u64).sum();
    let (needed, ample) = machine.protocol.os().extra_memory(cpus, initrd + modules);
    let round = |extra: u64| kernel.memory_needed().saturating_add(extra).div_ceil(MIB).max(2);
    match asked.map(|bytes| bytes / MIB) {
        None => Ok(DEFAULT_MEMORY.max(round(ample).min(crate::MAX_MEMORY / MIB) * MIB)),
        Some(mib) if mib >= round(needed) => Ok(mib * MIB),
        Some(mib) => Err(Error::Refused(format!(
            "{mib} MiB of memory is too little: this guest needs at least --memory {}M",
            round(needed)
        ))),
    }
}
