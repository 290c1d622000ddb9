//! Private files and input files.

use std::{
    fs::{self, File},
    io::{self, Read},
    path::Path,
};

use anyhow::Context;

/// Creates `path` and any missing parents with mode 0700.
pub fn create_private_directory(path: &Path) -> io::Result<()> {
    let mut builder = fs::DirBuilder::new();
    #[cfg(unix)]
    std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
    builder.recursive(true).create(path)
}

/// Atomically writes a file that only its owner can read.
pub fn write_private_file(path: &Path, contents: &[u8]) -> io::Result<()> {
    let mut file = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(Path::new(".")))?;
    io::Write::write_all(&mut file, contents)?;
    file.persist(path)?;
    Ok(())
}

/// Opens `path`, or standard input if it is `-`.
pub fn open_input(path: &Path) -> anyhow::Result<Box<dyn Read + Send>> {
    if path == Path::new("-") {
        return Ok(Box::new(io::stdin()));
    }
    let file = File::open(path).with_context(|| format!("cannot open {}", path.display()))?;
    Ok(Box::new(file))
}

/// Decodes `reader` to UTF-8 without a byte-order mark.
pub fn decode_text(reader: impl Read + Send) -> impl Read + Send {
    encoding_rs_io::DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(reader)
}

/// Opens `path` as [`open_input`] does, and decodes it with [`decode_text`].
pub fn open_text_input(path: &Path) -> anyhow::Result<impl Read + Send + use<>> {
    open_input(path).map(decode_text)
}
