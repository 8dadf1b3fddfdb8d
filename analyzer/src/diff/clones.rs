//! Compilers specialise and split functions, and name the pieces with suffixes that change from
//! build to build.

/// GCC's, and LLVM's `cold`, `llvm`, `specialized` and `__uniq`. Most are followed by a number.
const SUFFIXES: [&str; 9] = [
    "cold",
    "constprop",
    "isra",
    "llvm",
    "localalias",
    "lto_priv",
    "part",
    "specialized",
    "__uniq",
];

/// The function that `name` is a piece of: `f` for `f.isra.0.cold`, and for `f [clone .cold]` as
/// C++ is demangled.
pub fn original(name: &str) -> &str {
    let mut name = name.split_once(" [clone .").map_or(name, |(function, _)| function);
    while let Some(function) = without_suffix(name) {
        name = function;
    }
    name
}

fn without_suffix(name: &str) -> Option<&str> {
    let (rest, last) = name.rsplit_once('.')?;
    let is_number = last.bytes().all(|byte| byte.is_ascii_digit());
    let (function, suffix) = if is_number { rest.rsplit_once('.')? } else { (rest, last) };
    (!function.is_empty() && SUFFIXES.contains(&suffix)).then_some(function)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_compilers_suffixes_are_dropped() {
        for name in ["f.isra.0", "f.constprop.12.isra.0.cold", "f.llvm.8812", "f [clone .cold]"] {
            assert_eq!(original(name), "f");
        }
        for name in ["main.main", "main.part.func1", "f.1", ".cold", "libc.so.6", ""] {
            assert_eq!(original(name), name);
        }
    }
}
