//! Copies an object inside its bucket, which is how a store renames.

use std::io::{self, ErrorKind};
use std::ops::Range;
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream};
use object_store::ObjectStoreExt;
use object_store::aws::AmazonS3;
use object_store::client::HttpClient;
use object_store::multipart::PartId;
use object_store::signer::{HeaderMap, HeaderValue, Method, SignedUrlOptions, Signer};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;

use super::upload::{MAX_PARTS, Multipart};
use super::{Object, RUNTIME, describe, http, wait};

/// S3 copies at most 5 GiB in one request, and no faster than it serves one connection.
const COPY_BYTES: u64 = 256 << 20;

/// Outlasts all the attempts at one part.
const SIGNATURE_LIFE: Duration = Duration::from_secs(3 * 60 * 60);

/// What is escaped in a URL's path.
const RESERVED: &AsciiSet =
    &NON_ALPHANUMERIC.remove(b'/').remove(b'-').remove(b'.').remove(b'_').remove(b'~');

/// Sends S3's `UploadPartCopy` for a range, which object_store signs but has no call for.
pub struct PartCopier {
    signer: AmazonS3,
    bucket: String,
    client: HttpClient,
}

#[derive(Deserialize)]
struct CopyPartResult {
    #[serde(rename = "ETag")]
    etag: String,
}

/// Replaces `to` at once and whole. A stopped operation does not interrupt the request that does
/// so, since the caller could not tell whether it had taken effect.
pub fn copy(from: &Object, to: &Object) -> io::Result<()> {
    if let Some(copier) = &from.store.copier
        && let len = from.size()?
        && len > COPY_BYTES
    {
        let multipart = wait(&to.io, Multipart::create(to.clone()))?;
        let step = COPY_BYTES.max(len.div_ceil(MAX_PARTS as u64));
        let parts = stream::iter(0..len.div_ceil(step)).map(|index| {
            let range = index * step..len.min((index + 1) * step);
            copier.copy_part(from, range, to, &multipart.id, index)
        });
        let parts = wait(&to.io, parts.buffered(to.limits.requests).try_collect())?;
        return RUNTIME.block_on(multipart.complete(parts));
    }
    RUNTIME.block_on(from.store.writes.copy(&from.path, &to.path)).map_err(describe)
}

impl PartCopier {
    pub fn new(signer: AmazonS3, bucket: &str, client: HttpClient) -> Self {
        Self { signer, bucket: bucket.into(), client }
    }

    /// Safe to cancel.
    async fn copy_part(
        &self,
        from: &Object,
        range: Range<u64>,
        to: &Object,
        upload: &str,
        index: u64,
    ) -> io::Result<PartId> {
        let _permit = to.limits.uploads.acquire().await;
        let value = |text: String| HeaderValue::try_from(text).map_err(io::Error::other);
        let source =
            format!("{}/{}", self.bucket, utf8_percent_encode(from.path.as_ref(), RESERVED));
        let mut headers = HeaderMap::new();
        headers.insert("x-amz-copy-source", value(source)?);
        let range = format!("bytes={}-{}", range.start, range.end - 1);
        headers.insert("x-amz-copy-source-range", value(range)?);
        let query = [("partNumber", (index + 1).to_string()), ("uploadId", upload.into())];
        let mut options = SignedUrlOptions::new().with_query(query);
        options.signed_headers = headers.clone();
        let url = self.signer.signed_url_opts(Method::PUT, &to.path, SIGNATURE_LIFE, &options);
        let url = url.await.map_err(describe)?;
        headers.insert("content-length", HeaderValue::from(0));
        let (response, text) = http::send(&self.client, Method::PUT, url.as_str(), headers).await?;
        match quick_xml::de::from_str(&text) {
            Ok(CopyPartResult { etag }) => Ok(PartId { content_id: etag }),
            Err(_) => {
                let status = response.status();
                let kind = match status.as_u16() {
                    401 | 403 => ErrorKind::PermissionDenied,
                    _ => ErrorKind::Other,
                };
                Err(io::Error::new(
                    kind,
                    format!("the store answered a copy with {status}: {text}"),
                ))
            }
        }
    }
}
