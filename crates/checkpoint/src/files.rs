//! Whole files in a folder or bucket, for other features that write where checkpoints may be.

use std::io::Write;

use byway_protocol::Result;

use crate::storage::Folder;

/// Writes each file under its name in `location`. Blocks.
pub fn write_files(location: &str, files: &[(String, impl AsRef<[u8]>)]) -> Result<()> {
    let folder = Folder::open(location, true, Default::default())?;
    files.iter().try_for_each(|(name, bytes)| write(&folder, name, bytes.as_ref()))
}

/// Fails unless a file can be written in `location`. Blocks.
pub fn check_writable(location: &str) -> Result<()> {
    const PROBE: &str = ".byway-probe";
    let folder = Folder::open(location, true, Default::default())?;
    write(&folder, PROBE, &[])?;
    // The right to create objects does not include the right to delete them.
    let _ = folder.remove(PROBE);
    Ok(())
}

fn write(folder: &Folder, name: &str, bytes: &[u8]) -> Result<()> {
    let mut file = folder.create(name.into())?;
    let written = file.write_all(bytes).and_then(|()| file.finish());
    written.map_err(|error| folder.failure("write", name, error))
}
