//! `--xla_dump_to`: a worker compiles the program into a temporary folder, whose files go to the
//! client. This is a compilation of its own, since the real one may come from the cache.

use std::sync::Arc;

use bytes::{Buf, Bytes};
use byway_link::{Errand, Error, Query, Result, Source, decode};
use prost::Message;

use super::{any_worker, errand};
use crate::hub::Hub;

/// XLA's own values of flags that a client's options lose with all others about dumps.
const DEFAULTS: [(&str, &str); 6] = [
    ("xla_enable_dumping", "True"),
    ("xla_dump_max_hlo_modules", "-1"),
    ("xla_dump_hlo_as_long_text", "True"),
    ("xla_dump_enable_mlir_pretty_form", "True"),
    ("xla_dump_buffer_assignment_analysis", "True"),
    ("xla_dump_full_hlo_config", "True"),
];

/// The part of `xla.CompileOptionsProto` that overrides flags. Protobuf merges by concatenation.
#[derive(Message)]
struct Overrides {
    #[prost(btree_map = "string, message", tag = "7")]
    flags: std::collections::BTreeMap<String, Override>,
}

#[derive(Clone, PartialEq, Message)]
struct Override {
    #[prost(string, tag = "1")]
    text: String,
}

/// The body is a list of a module, its options, and the name and value of each flag about dumps.
/// The reply is a list of the name and contents of each file. In a list, each entry follows its size.
pub async fn dump(hub: &Arc<Hub>, body: Bytes) -> Result<Bytes> {
    let entries = split(body)?;
    let [module, options, flags @ ..] = &entries[..] else { return Err(malformed()) };
    let defaults = DEFAULTS.map(|(name, text)| (name.into(), Override { text: text.into() }));
    let mut overrides = Overrides { flags: defaults.into() };
    for flag in flags.chunks_exact(2) {
        let [name, text] = [0, 1].map(|n| String::from_utf8_lossy(&flag[n]).into_owned());
        if !name.starts_with("xla_dump_") || name.ends_with("_to") {
            return Err(Error::invalid(format!("{name} is no flag about what to dump")));
        }
        overrides.flags.insert(name, Override { text });
    }
    let (module, options) = (module.clone(), byway_ifrt::filter_options(options)?);
    let (hub, worker) = (hub.clone(), any_worker(hub)?);
    // The folder is removed also if the caller hangs up.
    let collect = tokio::spawn(async move {
        let folder: String = decode(&errand(&hub, worker, Errand::MakeFolder).await?)?;
        overrides.flags.insert("xla_dump_to".into(), Override { text: folder.clone() });
        let source = Source {
            digest: [0; 32],
            module,
            options: [&options.filtered[..], &overrides.encode_to_vec()].concat().into(),
            devices: options.devices,
            replicas: options.replicas,
        };
        let compiled = hub.query(worker, Query::Compile(Box::new(source))).await;
        let files = errand(&hub, worker, Errand::CollectFolder(folder)).await?;
        let files: Vec<(Bytes, Bytes)> = decode(&files)?;
        // What a failed compilation has dumped is wanted most of all.
        compiled.err().filter(|_| files.is_empty()).map_or(Ok(files), Err)
    });
    let mut reply = Vec::new();
    for entry in collect.await.map_err(std::io::Error::other)??.iter().flat_map(|(a, b)| [a, b]) {
        reply.extend((entry.len() as u64).to_le_bytes());
        reply.extend_from_slice(entry);
    }
    Ok(reply.into())
}

fn split(mut body: Bytes) -> Result<Vec<Bytes>> {
    let mut entries = Vec::new();
    while !body.is_empty() {
        let size = body.try_get_u64_le().ok().filter(|&size| size <= body.len() as u64);
        entries.push(body.split_to(size.ok_or_else(malformed)? as usize));
    }
    Ok(entries)
}

fn malformed() -> Error {
    Error::invalid("a malformed session.dump call")
}
