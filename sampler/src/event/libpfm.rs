//! libpfm4, which knows each CPU model's events. It is loaded when a name first needs it.
//!
//! The structures are those of `<perfmon/pfmlib.h>` and `<perfmon/pfmlib_perf_event.h>`. Each tells
//! the library its own size, so that later versions can still fill it.

#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_char, c_int};
use std::sync::OnceLock;
use std::{iter, ptr};

use libloading::Library;
use parking_lot::{Mutex, MutexGuard};
use perf_event_open_sys::bindings::perf_event_attr;
use tprof_sys::Counter;

const OS_NONE: c_int = 0;
const OS_PERF_EVENT: c_int = 1;
const PMU_TYPE_CORE: c_int = 1;
const ATTR_UMASK: c_int = 1;
const KERNEL_AND_USER: c_int = 0b1001;
/// PMUs are numbered in ten bits. How many there are depends on the library's version.
const PMU_NUMBERS: c_int = 1 << 10;

/// A string in the library's static tables, or null.
#[derive(Default)]
#[repr(transparent)]
struct Text(*const c_char);

impl Text {
    fn read(&self) -> String {
        if self.0.is_null() {
            return String::new();
        }
        // SAFETY: only the library sets the pointer, to a C string, and it is never unloaded.
        unsafe { CStr::from_ptr(self.0) }.to_string_lossy().into_owned()
    }
}

#[derive(Default)]
#[repr(C)]
struct PmuInfo {
    name: Text,
    desc: Text,
    size: usize,
    pmu: c_int,
    kind: c_int,
    nevents: c_int,
    first_event: c_int,
    unused: [c_int; 3],
    flags: u32,
}

/// `pfm_event_info_t` and `pfm_event_attr_info_t`, which agree in size and in their first fields.
#[derive(Default)]
#[repr(C)]
struct Info {
    name: Text,
    desc: Text,
    equiv: Text,
    size: usize,
    code: u64,
    /// Of an attribute.
    kind: c_int,
    unused: [c_int; 2],
    /// Of an event.
    nattrs: c_int,
    unused_tail: u64,
}

#[derive(Default)]
#[repr(C)]
struct EncodeArg {
    attr: *mut perf_event_attr,
    fstr: *mut *mut c_char,
    size: usize,
    unused: [c_int; 4],
}

/// The PMU of one model of core.
#[derive(Default)]
pub(super) struct Model {
    /// Such as `skl`.
    pub name: String,
    /// Such as `Intel Skylake`.
    pub title: String,
    pub is_here: bool,
    pub size: c_int,
    pub first_event: c_int,
}

/// An event or a unit mask.
pub(super) struct Item {
    pub name: String,
    pub about: String,
    index: c_int,
    attributes: c_int,
}

/// Why a name has no encoding.
pub(super) enum Refusal {
    /// It holds a mode, which a [`Counter`] cannot.
    Modes,
    /// In the library's words.
    Other(String),
}

pub(super) struct Libpfm {
    pmu_info: unsafe extern "C" fn(c_int, &mut PmuInfo) -> c_int,
    next_event: unsafe extern "C" fn(c_int) -> c_int,
    event_info: unsafe extern "C" fn(c_int, c_int, &mut Info) -> c_int,
    attribute_info: unsafe extern "C" fn(c_int, c_int, c_int, &mut Info) -> c_int,
    encoding: unsafe extern "C" fn(*const c_char, c_int, c_int, &mut EncodeArg) -> c_int,
    strerror: unsafe extern "C" fn(c_int) -> Text,
    _library: Library,
}

impl Libpfm {
    /// The library, if it is installed. It promises no thread safety, hence the lock.
    pub fn get() -> Option<MutexGuard<'static, Self>> {
        static LOADED: OnceLock<Option<Mutex<Libpfm>>> = OnceLock::new();
        LOADED.get_or_init(|| Self::load().map(Mutex::new)).as_ref().map(Mutex::lock)
    }

    fn load() -> Option<Self> {
        // SAFETY: the soname fixes the ABI, and each type is that of the function's declaration.
        // The pointers stay beside the library that they point into.
        unsafe {
            let library = Library::new("libpfm.so.4").ok()?;
            let initialize =
                *library.get::<unsafe extern "C" fn() -> c_int>("pfm_initialize").ok()?;
            (initialize() == 0).then_some(())?;
            Some(Self {
                pmu_info: *library.get("pfm_get_pmu_info").ok()?,
                next_event: *library.get("pfm_get_event_next").ok()?,
                event_info: *library.get("pfm_get_event_info").ok()?,
                attribute_info: *library.get("pfm_get_event_attr_info").ok()?,
                encoding: *library.get("pfm_get_os_event_encoding").ok()?,
                strerror: *library.get("pfm_strerror").ok()?,
                _library: library,
            })
        }
    }

    /// Cores only: an uncore PMU cannot tell a guest's events from the host's.
    pub fn models(&self) -> impl Iterator<Item = Model> {
        (0..PMU_NUMBERS).filter_map(|number| {
            let mut info = PmuInfo { size: size_of::<PmuInfo>(), ..PmuInfo::default() };
            // SAFETY: `info` says its own size, and an unknown number is only an error.
            let found = unsafe { (self.pmu_info)(number, &mut info) } == 0;
            (found && info.kind == PMU_TYPE_CORE).then(|| Model {
                name: info.name.read(),
                title: info.desc.read(),
                is_here: info.flags & 1 != 0,
                size: info.nevents,
                first_event: info.first_event,
            })
        })
    }

    pub fn events(&self, model: &Model) -> impl Iterator<Item = Item> {
        // SAFETY: the library checks the index, and answers -1 after the last.
        let next = |&index: &c_int| Some(unsafe { (self.next_event)(index) });
        let indices = iter::successors(Some(model.first_event), next).take_while(|&it| it >= 0);
        indices.filter_map(|index| {
            let mut info = Info::new();
            // SAFETY: `info` says its own size, and the index is the library's.
            let found = unsafe { (self.event_info)(index, OS_NONE, &mut info) } == 0;
            found.then(|| info.item(index, info.nattrs))
        })
    }

    pub fn unit_masks(&self, event: &Item) -> impl Iterator<Item = Item> {
        (0..event.attributes).filter_map(|n| {
            let mut info = Info::new();
            // SAFETY: `info` says its own size, and both indices are the library's.
            let found = unsafe { (self.attribute_info)(event.index, n, OS_NONE, &mut info) } == 0;
            (found && info.kind == ATTR_UMASK).then(|| info.item(n, 0))
        })
    }

    pub fn encode(&self, model: &Model, name: &str) -> Result<Counter, Refusal> {
        let text = CString::new(format!("{}::{name}", model.name))
            .map_err(|error| Refusal::Other(error.to_string()))?;
        let mut attr = perf_event_attr::default();
        let size = size_of::<EncodeArg>();
        let mut arg =
            EncodeArg { attr: &raw mut attr, fstr: ptr::null_mut(), size, unused: [0; 4] };
        // SAFETY: `text` and `attr` outlive the call. A size of 0 in `attr` means the first
        // version of that structure, which has all the fields that are read here.
        unsafe {
            match (self.encoding)(text.as_ptr(), KERNEL_AND_USER, OS_PERF_EVENT, &mut arg) {
                0 if attr.exclude_user() | attr.exclude_kernel() != 0 => Err(Refusal::Modes),
                0 => Ok(Counter::new(attr.type_, attr.config)
                    .with_config1(attr.__bindgen_anon_3.config1)),
                error => Err(Refusal::Other((self.strerror)(error).read())),
            }
        }
    }
}

impl Info {
    fn new() -> Self {
        Self { size: size_of::<Self>(), ..Self::default() }
    }

    fn item(&self, index: c_int, attributes: c_int) -> Item {
        Item { name: self.name.read(), about: self.desc.read(), index, attributes }
    }
}
