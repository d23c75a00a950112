//! Who is calling, and how they label the call.

use crate::receipt::Tags;

pub const ANONYMOUS: &str = "anonymous";
const LONGEST_NAME: usize = 128;
const MOST_TAGS: usize = 16;

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum CallerError {
    #[error("x-submeter-tenant must be one name of at most {LONGEST_NAME} bytes of UTF-8, without control characters")]
    Tenant,
    #[error(
        "x-submeter-tags must look like key=value,key=value: at most {MOST_TAGS}, each key and value within {LONGEST_NAME} bytes"
    )]
    Tags,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Caller {
    pub tenant: String,
    pub tags: Tags,
}

impl Caller {
    /// From every line of the two headers.
    pub fn read<'a>(
        tenants: impl Iterator<Item = &'a [u8]>,
        tag_lines: impl Iterator<Item = &'a [u8]>,
    ) -> Result<Self, CallerError> {
        let mut tenant = None;
        for line in tenants {
            let name = clean(line).ok_or(CallerError::Tenant)?;
            // Choosing between two names would let a client override the one that a gateway added.
            if tenant.replace(name).is_some_and(|other| other != name) {
                return Err(CallerError::Tenant);
            }
        }
        let mut tags = Tags::new();
        for pair in
            tag_lines.flat_map(|line| line.split(|byte| *byte == b',')).filter(|pair| !pair.trim_ascii().is_empty())
        {
            let mut halves = pair.splitn(2, |byte| *byte == b'=').map(clean);
            match (halves.next().flatten(), halves.next().flatten()) {
                (Some(key), Some(value)) if !key.is_empty() && tags.len() < MOST_TAGS => {
                    tags.insert(key.to_owned(), value.to_owned())
                }
                _ => return Err(CallerError::Tags),
            };
        }
        Ok(Self { tenant: tenant.filter(|name| !name.is_empty()).unwrap_or(ANONYMOUS).to_owned(), tags })
    }
}

fn clean(bytes: &[u8]) -> Option<&str> {
    str::from_utf8(bytes)
        .ok()
        .map(str::trim)
        .filter(|text| text.len() <= LONGEST_NAME && !text.contains(char::is_control))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(tenants: &[&str], tags: &[&str]) -> Result<Caller, CallerError> {
        Caller::read(tenants.iter().map(|line| line.as_bytes()), tags.iter().map(|line| line.as_bytes()))
    }

    #[test]
    fn tags_are_read_as_people_type_them() {
        let caller = read(&[" Zoë "], &["team = search, url=a=b,", "empty="]).unwrap();
        assert_eq!(caller.tenant, "Zoë");
        assert_eq!(serde_json::to_string(&caller.tags).unwrap(), r#"{"empty":"","team":"search","url":"a=b"}"#);
        assert_eq!(read(&[""], &[]).unwrap().tenant, ANONYMOUS);
    }

    #[test]
    fn what_cannot_be_billed_as_sent_is_refused() {
        assert_eq!(read(&["a", "b"], &[]), Err(CallerError::Tenant));
        assert_eq!(read(&[&"x".repeat(129)], &[]), Err(CallerError::Tenant));
        assert_eq!(read(&[], &["no-value"]), Err(CallerError::Tags));
        let many: Vec<String> = (0..17).map(|n| format!("k{n}=v")).collect();
        assert_eq!(read(&[], &[&many.join(",")]), Err(CallerError::Tags));
    }
}
