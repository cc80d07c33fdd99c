//! Reads and parses the file of `--payload_file_path`, once, before a test starts.

use std::{fs::File, io::Read, path::Path};

use pinwise::{Error, Result};

use crate::wire::printable;

const MAX_FILE: u64 = 64 << 20;

/// Words such as `0xaabbccdd` between commas, semicolons or spaces. Each gives four bytes, lowest first.
fn parse(text: &str) -> Result<Vec<u8>, String> {
    let words = text.split(|c: char| matches!(c, ',' | ';') || c.is_whitespace());
    // A spreadsheet may quote each cell.
    let words = words.map(|word| word.trim_matches('"')).filter(|word| !word.is_empty());
    let mut bytes = Vec::new();
    for (word, number) in words.zip(1..) {
        let digits = word.strip_prefix("0x").or(word.strip_prefix("0X"));
        let value =
            digits.and_then(|digits| u32::from_str_radix(digits, 16).ok()).ok_or_else(|| {
                let shown = printable(&word.as_bytes()[..word.len().min(24)]);
                format!("word {number} is \"{shown}\", not 32 bits such as 0xaabbccdd")
            })?;
        bytes.extend(value.to_le_bytes());
    }
    if bytes.is_empty() { Err("it holds no word".to_owned()) } else { Ok(bytes) }
}

/// The bytes that fill messages, over and over.
pub(crate) fn read(path: &Path) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_FILE + 1).read_to_end(&mut bytes))
        .map_err(|cause| Error::os(format_args!("cannot read the payload in {path:?}"), cause))?;
    let parsed = if bytes.len() as u64 > MAX_FILE {
        Err("it is over 64 MiB".to_owned())
    } else {
        // A byte-order mark overrides the encoding.
        parse(&encoding_rs::UTF_8.decode(&bytes).0)
    };
    parsed.map_err(|why| Error::invalid_input(format!("cannot use the payload in {path:?}: {why}")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn words_are_little_endian_however_they_are_spaced() {
        assert_eq!(parse("0xaabbccdd,\r\n0X1, ").unwrap(), [0xdd, 0xcc, 0xbb, 0xaa, 1, 0, 0, 0]);
        assert!(parse("0x1,0x123456789").unwrap_err().contains("word 2"));
        assert!(parse("\n").is_err());
    }

    #[test]
    fn a_file_may_start_with_a_byte_order_mark() {
        let text = "\u{feff}\"0x04030201\";\r\n";
        let utf16 = Vec::from_iter(text.encode_utf16().flat_map(u16::to_le_bytes));
        for bytes in [text.as_bytes(), &utf16] {
            let file = tempfile::NamedTempFile::new().unwrap();
            std::fs::write(&file, bytes).unwrap();
            assert_eq!(read(file.path()).unwrap(), [1, 2, 3, 4]);
        }
    }
}
