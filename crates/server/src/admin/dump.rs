//! `--xla_dump_to`: a worker compiles the program into a temporary folder, whose files go to the
//! client. This is a compilation of its own, since the real one may come from the cache.

use bytes::Bytes;
use byway_protocol::{Error, HOST, HostRequest, Result, WorkerRequest, XlaSource, decode, encode};
use prost::Message;

use crate::driver::Driver;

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

/// Gives the name and the contents of each file.
pub async fn dump(
    driver: &Driver,
    module: Bytes,
    options: &Bytes,
    flags: Vec<(String, String)>,
) -> Result<Vec<(Bytes, Bytes)>> {
    let defaults = DEFAULTS.map(|(name, text)| (name.into(), Override { text: text.into() }));
    let mut overrides = Overrides { flags: defaults.into() };
    for (name, text) in flags {
        if !name.starts_with("xla_dump_") || name.ends_with("_to") {
            return Err(Error::invalid(format!("{name} is no flag about what to dump")));
        }
        overrides.flags.insert(name, Override { text });
    }
    let options = byway_ifrt::filter_options(options)?;
    let (driver, worker) = (driver.clone(), driver.any_worker()?);
    // The folder is removed also if the caller hangs up.
    let collect = tokio::spawn(async move {
        let ask = |request| driver.ask_feature(worker, HOST, encode(&request));
        let folder: String = decode(&ask(HostRequest::MakeFolder).await?)?;
        overrides.flags.insert("xla_dump_to".into(), Override { text: folder.clone() });
        let source = XlaSource {
            digest: [0; 32],
            module,
            options: [&options.filtered[..], &overrides.encode_to_vec()].concat().into(),
            devices: options.devices,
            replicas: options.replicas,
        };
        let compiled = driver.ask(worker, WorkerRequest::Compile(Box::new(source))).await;
        let files = ask(HostRequest::CollectFolder(folder)).await?;
        let files: Vec<(Bytes, Bytes)> = decode(&files)?;
        // What a failed compilation has dumped is wanted most of all.
        compiled.err().filter(|_| files.is_empty()).map_or(Ok(files), Err)
    });
    collect.await.map_err(std::io::Error::other)?
}
