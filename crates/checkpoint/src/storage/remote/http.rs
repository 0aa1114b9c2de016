//! Settings, timeouts and retries, and the few requests that object_store has no call for.
//!
//! No request has a limit on its whole time, which would fail every transfer on a slow link.

use std::io;
use std::str::FromStr;
use std::time::Duration;

use object_store::client::{HttpClient, HttpConnector, HttpRequest, HttpRequestBody};
use object_store::client::{HttpResponse, ReqwestConnector};
use object_store::signer::{HeaderMap, Method};
use object_store::{ClientOptions, RetryConfig};

use super::{describe, with_causes};

/// A read is tried again after the store has been silent for this long.
pub const READ_TIMEOUT: Duration = Duration::from_secs(30);

/// The same for a write, which the store answers only once it has taken or copied all the bytes.
/// TCP notices a dead peer far sooner.
pub const WRITE_TIMEOUT: Duration = Duration::from_secs(15 * 60);

/// object_store's settings for HTTP, from the variables whose names begin with `prefix`.
pub fn options(prefix: &str, timeout: Duration) -> ClientOptions {
    let defaults = ClientOptions::new()
        .with_allow_http(true)
        .with_timeout_disabled()
        .with_read_timeout(timeout);
    settings(prefix).fold(defaults, |options, (key, value)| options.with_config(key, value))
}

/// The variables that are `prefix` and one of object_store's keys. An empty one counts as unset.
pub fn settings<Key: FromStr>(prefix: &str) -> impl Iterator<Item = (Key, String)> {
    std::env::vars_os().filter_map(move |(name, value)| {
        let key = name.to_str()?.strip_prefix(prefix)?.to_lowercase().parse().ok()?;
        Some((key, value.into_string().ok().filter(|value| !value.is_empty())?))
    })
}

/// Leaves time to try again after a request has timed out.
pub fn retries(timeout: Duration) -> RetryConfig {
    let defaults = RetryConfig::default();
    RetryConfig { retry_timeout: defaults.retry_timeout.max(2 * timeout), ..defaults }
}

pub fn client(options: &ClientOptions) -> io::Result<HttpClient> {
    ReqwestConnector::default().connect(options).map_err(describe)
}

/// Sends a request that has no body and is safe to repeat, until the store neither fails nor asks
/// to slow down. Gives the response's head, and its body as text. Safe to cancel.
pub async fn send(
    client: &HttpClient,
    method: Method,
    url: &str,
    headers: HeaderMap,
) -> io::Result<(HttpResponse, String)> {
    let mut request = HttpRequest::new(HttpRequestBody::empty());
    *request.uri_mut() = url.parse().map_err(io::Error::other)?;
    (*request.method_mut(), *request.headers_mut()) = (method, headers);
    let attempt = async || {
        let broken = |error| with_causes(&error);
        let (head, body) = client.execute(request.clone()).await.map_err(broken)?.into_parts();
        let text = String::from_utf8_lossy(&body.bytes().await.map_err(broken)?).into_owned();
        // S3 begins its answer to a copy at once, so a failure may follow a status of 200.
        let failed_late = head.status.is_success() && text.contains("<Error>");
        if head.status.is_server_error() || head.status.as_u16() == 429 || failed_late {
            return Err(format!("the store answered {}: {text}", head.status));
        }
        Ok((HttpResponse::from_parts(head, String::new().into()), text))
    };
    for retry in 0..7 {
        if let Ok(response) = attempt().await {
            return Ok(response);
        }
        tokio::time::sleep(Duration::from_millis(50 << retry)).await;
    }
    attempt().await.map_err(io::Error::other)
}
