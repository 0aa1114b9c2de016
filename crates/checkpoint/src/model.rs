//! Finds the file that a safetensors model starts from: its only one, or its index.

use std::sync::Arc;

use byway_protocol::Result;

use crate::storage::{Folder, Span};
use crate::{Io, damaged};

pub const SINGLE: &str = "model.safetensors";
pub const INDEX: &str = "model.safetensors.index.json";

/// What Transformers and Diffusers take from a folder, whatever else is in it.
pub const USUAL: [&str; 4] = [
    SINGLE,
    INDEX,
    "diffusion_pytorch_model.safetensors",
    "diffusion_pytorch_model.safetensors.index.json",
];

/// The folder, the file's name in it, and the file. A file that is named outright may have any
/// name, as the blobs in Hugging Face's cache do.
pub fn find(location: &str, io: Arc<Io>) -> Result<(Folder, String, Span)> {
    let (parent, name) =
        location.rfind('/').map_or((".", location), |at| location.split_at(at + 1));
    let named = Folder::open(parent, false, io.clone()).and_then(|folder| {
        let file = folder.find(name)?.ok_or_else(|| damaged(format!("there is no {name}")))?;
        Ok((folder, name.into(), file))
    });
    if named.is_ok() || is_file(name) {
        return named;
    }
    let folder = Folder::open(location, false, io)?;
    for name in USUAL {
        if let Some(file) = folder.find(name)? {
            return Ok((folder, name.into(), file));
        }
    }
    let name = choose(folder.list(false)?)?;
    let file = folder.find(&name)?.ok_or_else(|| damaged(format!("{name} is missing")))?;
    Ok((folder, name, file))
}

/// Whether this is the name of a safetensors file or of an index of them. Diffusers puts the name
/// of a variant into either, as in `.fp16.safetensors` and `.safetensors.index.fp16.json`.
pub fn is_file(path: &str) -> bool {
    let name = path.rsplit('/').next().unwrap_or(path).to_ascii_lowercase();
    name.ends_with(".safetensors")
        || name.ends_with(".json") && name.contains(".index.") && name.contains(".safetensors.")
}

/// The one model among the files of a folder that has none of the usual names.
fn choose(names: Vec<String>) -> Result<String> {
    let is_shard = |name: &String| {
        let is_digit = |c: char| c.is_ascii_digit();
        name.rsplit_once("-of-")
            .is_some_and(|(a, b)| a.ends_with(is_digit) && b.starts_with(is_digit))
    };
    let (shards, mut models): (Vec<_>, Vec<_>) =
        names.into_iter().filter(|name| is_file(name)).partition(is_shard);
    match (models.len(), shards.first()) {
        (1, _) => Ok(models.remove(0)),
        (0, Some(shard)) => Err(damaged(format!("{shard} is a part of a model with no index"))),
        (0, None) => Err(damaged(format!("there is no {SINGLE}, {INDEX} or other such file"))),
        _ => Err(damaged(format!("it has several models, so name one: {}", models.join(", ")))),
    }
}
