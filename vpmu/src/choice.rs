//! Which PMU a guest gets, if any.

use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::model::Model;
use crate::{Passthrough, Spec, SpecError, syntax};

/// A guest's PMU, parsed from `none`, `host[,OPTION]...` or `MODEL[,OPTION]...`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Choice {
    /// No PMU.
    #[default]
    None,
    /// The hypervisor's own virtual PMU, backed by the host's.
    Host(Passthrough),
    /// An emulated one.
    Model(Spec),
}

impl FromStr for Choice {
    type Err = SpecError;

    fn from_str(text: &str) -> Result<Self, SpecError> {
        let text = syntax::normalize(text)?;
        match syntax::name(&text) {
            "none" if text == "none" => Ok(Self::None),
            "none" => Err(SpecError::NoneWithOptions),
            "host" => Passthrough::parse(&text).map(Self::Host),
            name if Model::named(name).is_some() => text.parse().map(Self::Model),
            name => {
                let known = ["none", "host"].into_iter().chain(Model::names());
                Err(syntax::unknown("PMU", name, known))
            }
        }
    }
}
