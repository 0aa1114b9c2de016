//! The choice of a protocol version.

use std::ops::RangeInclusive;

use byway_protocol::{Code, Error, Result};

use crate::proto;

/// From 22 on the client picks all array handles and asks for results by `fetch_execute_result`.
const PROTOCOL: RangeInclusive<i32> = 22..=28;
const SERDES: RangeInclusive<i32> = 0..=7;

/// The newest version that both sides speak. An answer outside the client's offer would abort it.
pub fn negotiate(offer: &proto::GetVersionRequest) -> Result<proto::Version> {
    let (min, max) = (offer.min_version.unwrap_or_default(), offer.max_version.unwrap_or_default());
    let pick = |what: &str, ours: RangeInclusive<i32>, min: i32, max: i32| {
        let newest = max.min(*ours.end());
        if newest >= min.max(*ours.start()) {
            return Ok(newest);
        }
        let remedy = if max < *ours.start() { "jax and jaxlib" } else { "byway" };
        let message = format!(
            "this jaxlib speaks IFRT Proxy {what} versions {min} to {max} and byway {} to {}: \
             upgrade {remedy}",
            ours.start(),
            ours.end()
        );
        Err(Error::new(Code::FailedPrecondition, message))
    };
    Ok(proto::Version {
        protocol_version: pick("protocol", PROTOCOL, min.protocol_version, max.protocol_version)?,
        ifrt_serdes_version_number: pick(
            "serialization",
            SERDES,
            min.ifrt_serdes_version_number,
            max.ifrt_serdes_version_number,
        )?,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn offer(min: i32, max: i32) -> Result<i32> {
        let version =
            |protocol_version| Some(proto::Version { protocol_version, ..Default::default() });
        let offer =
            proto::GetVersionRequest { min_version: version(min), max_version: version(max) };
        negotiate(&offer).map(|version| version.protocol_version)
    }

    #[test]
    fn the_answer_is_inside_the_offer_or_names_the_remedy() {
        assert_eq!(offer(16, 25), Ok(25));
        assert_eq!(offer(16, 99), Ok(28));
        assert!(offer(3, 15).unwrap_err().message.ends_with("upgrade jax and jaxlib"));
        assert!(offer(90, 99).unwrap_err().message.ends_with("upgrade byway"));
    }
}
