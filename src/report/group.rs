//! What a report can be grouped by.

use std::fmt;
use std::str::FromStr;

use jiff::tz::TimeZone;

use crate::receipt::Receipt;

#[derive(Clone, Debug, PartialEq)]
pub enum Dimension {
    Tenant,
    Model,
    Upstream,
    Operation,
    Outcome,
    Tag(String),
    Hour,
    Day,
    Month,
}

const NAMED: [(&str, Dimension); 8] = [
    ("tenant", Dimension::Tenant),
    ("model", Dimension::Model),
    ("upstream", Dimension::Upstream),
    ("operation", Dimension::Operation),
    ("outcome", Dimension::Outcome),
    ("hour", Dimension::Hour),
    ("day", Dimension::Day),
    ("month", Dimension::Month),
];

impl Dimension {
    pub fn of(&self, receipt: &Receipt, zone: &TimeZone) -> Option<String> {
        let local = |format| receipt.ended_at.to_zoned_datetime(zone.clone()).strftime(format).to_string();
        match self {
            Self::Tenant => Some(receipt.tenant.clone()),
            Self::Model => receipt.model.clone(),
            Self::Upstream => Some(receipt.upstream.clone()),
            Self::Operation => Some(receipt.operation.clone()),
            Self::Outcome => Some(receipt.outcome.name().to_owned()),
            Self::Tag(key) => receipt.tags.get(key).cloned(),
            // The offset tells apart the hour that comes twice when daylight saving ends.
            Self::Hour => Some(local("%Y-%m-%dT%H:00%:z")),
            Self::Day => Some(local("%Y-%m-%d")),
            Self::Month => Some(local("%Y-%m")),
        }
    }
}

impl FromStr for Dimension {
    type Err = String;
    fn from_str(typed: &str) -> Result<Self, String> {
        if let Some((_, key)) = typed
            .split_once(':')
            .filter(|(kind, key)| kind.trim().eq_ignore_ascii_case("tag") && !key.trim().is_empty())
        {
            return Ok(Self::Tag(key.trim().to_owned()));
        }
        let found = NAMED.into_iter().find(|(name, _)| name.eq_ignore_ascii_case(typed.trim()));
        found
            .map(|(_, dimension)| dimension)
            .ok_or_else(|| format!("group by {} or tag:KEY", NAMED.map(|(name, _)| name).join(", ")))
    }
}

impl fmt::Display for Dimension {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tag(key) => write!(f, "tag:{key}"),
            _ => f.write_str(NAMED.iter().find(|(_, dimension)| dimension == self).map_or("", |(name, _)| name)),
        }
    }
}
