//! Well-formed results for every call of the client's, from RFC 1813, 1833 and 8881.
//!
//! A handle is the first letter of a name: `d` is a directory with `f`, a file, `l`, a link to that, and
//! `e`, an empty directory. Nothing is called `x`.

use pinwise::Result;
use pinwise_fuzz::pattern;
use pinwise_rpc::{CallHeader, Decoder, Encode};

use crate::server::Script;

pub const NFS: u32 = 100_003;
const NFSACL: u32 = 100_227;
const RPCBIND: u32 = 100_000;
/// What rpcbind says. Nothing dials it.
pub const PORT: u16 = 0x0102;
const PIECE: u32 = 8192;
const NOENT: u32 = 2;
/// What a client acts on: EXIST, NOTSUPP, DELAY, GRACE, STALE_CLIENTID, BADSESSION, RETRY_UNCACHED_REP
/// and others.
const STATUSES: [u32; 12] = [2, 13, 17, 70, 10004, 10008, 10013, 10022, 10052, 10054, 10063, 10068];

pub fn results(script: &mut Script, header: CallHeader, args: &mut Decoder<'_>) -> Result<Vec<u8>> {
    let mut out = Vec::new();
    match (header.program, header.version, header.procedure) {
        (RPCBIND, 2, _) => out.u32(PORT.into()),
        (RPCBIND, ..) => out.opaque(b"::1.1.2"),
        (NFSACL, ..) => return Ok(acl_3(script)),
        (NFS, _, 0) => &mut out,
        (NFS, 3, procedure) => return version_3(script, procedure, args),
        (NFS, ..) => return version_4(script, args),
        (.., 5) => out.bool(true).opaque(b"/").bool(true).opaque(b"*").bool(false).bool(false),
        _ => out.u32(status(script)).opaque(b"d").u32(1).u32(1),
    };
    Ok(out)
}

fn status(script: &mut Script) -> u32 {
    if script.input.misbehaves() { script.input.pick(&STATUSES) } else { 0 }
}

fn letter(args: &mut Decoder<'_>) -> Result<u8> {
    Ok(args.opaque(1024)?.first().copied().unwrap_or(b'f'))
}

fn kind(file: u8) -> u32 {
    match file {
        b'd' | b'e' => 2,
        b'l' => 5,
        _ => 1,
    }
}

/// Two pages.
fn page(directory: u8, cookie: u64) -> (&'static [u8], bool) {
    match (directory, cookie) {
        (b'd', 0) => (b".f", false),
        (b'd', _) => (b"le", true),
        _ => (b"", true),
    }
}

/// It may be short.
fn read(script: &mut Script, args: &mut Decoder<'_>) -> Result<Vec<u8>> {
    let offset = args.u64()?;
    let count = (args.u32()? as usize).min(script.size.saturating_sub(offset as usize));
    Ok(pattern(offset as usize, if script.input.flag() { count.div_ceil(2) } else { count }))
}

/// The count, the stability and the verifier.
fn write(script: &mut Script, offset: u64, data: &[u8]) -> Vec<u8> {
    let offset = offset as usize;
    let len = if script.input.flag() { data.len().div_ceil(2) } else { data.len() };
    script.written.resize(script.written.len().max(offset + len), 0);
    script.written[offset..][..len].copy_from_slice(&data[..len]);
    Vec::new().u32(len as u32).u32(script.input.pick(&[0, 2])).u64(script.input.or(1)).clone()
}

/// Every file's ACL names one user. The reply to SETACL is the start of this.
fn acl_3(script: &mut Script) -> Vec<u8> {
    let entries = [[1, 0, 6], [2, 7, 4], [4, 0, 4], [0x10, 0, 4], [0x20, 0, 4]];
    let words = [&[status(script), 0, 3, 5, 5], entries.as_flattened(), &[0, 0]].concat();
    words.into_iter().flat_map(u32::to_be_bytes).collect()
}

fn version_3(script: &mut Script, procedure: u32, args: &mut Decoder<'_>) -> Result<Vec<u8>> {
    let file = letter(args)?;
    let size = script.size as u64;
    let is_terse = script.input.flag();
    let attributes = |file| {
        let mut out = [kind(file), 0o644, 1, 0, 0].map(u32::to_be_bytes).concat();
        out.u64(size).raw(&[0; 56]).clone()
    };
    let perhaps =
        |file| if is_terse { vec![0; 4] } else { [&[0, 0, 0, 1], &attributes(file)[..]].concat() };
    let mut out = Vec::new();
    out.u32(status(script));
    match procedure {
        1 => out.raw(&attributes(file)),
        3 => match letter(args)? {
            b'x' => return Ok(vec![0, 0, 0, NOENT as u8]),
            found => out.opaque(&[found]).raw(&perhaps(found)),
        },
        4 => out.raw(&perhaps(file)).u32(args.u32()?),
        5 => out.raw(&perhaps(file)).opaque(b"d/f"),
        6 => {
            let data = read(script, args)?;
            out.raw(&perhaps(file)).u32(data.len() as u32).bool(false).opaque(&data)
        }
        7 => {
            let offset = args.u64()?;
            let _count_and_stability = args.u64()?;
            out.bool(false).raw(&perhaps(file)).raw(&write(script, offset, args.opaque(1 << 20)?))
        }
        8 if is_terse => out.bool(false),
        8 => out.bool(true).opaque(b"n"),
        16 | 17 => {
            let (names, is_last) = page(file, args.u64()?);
            out.raw(&perhaps(file)).u64(0);
            for &name in names {
                out.bool(true).u64(1).opaque(&[name]).u64(name.into());
                if procedure == 17 {
                    out.raw(&perhaps(name)).bool(true).opaque(&[name]);
                }
            }
            out.bool(false).bool(is_last)
        }
        19 => out.raw(&perhaps(file)).raw(&PIECE.to_be_bytes().repeat(4)),
        21 => out.bool(true).raw(&[0; 24]).bool(false).u64(script.input.or(1)),
        _ => &mut out,
    };
    Ok(out)
}

fn attributes_4(size: usize, file: u8, args: &mut Decoder<'_>) -> Result<Vec<u8>> {
    let _words = args.u32()?;
    let asked = args.u64()?;
    let mut values = Vec::new();
    for bit in (0..64).filter(|bit| asked.rotate_left(32) >> bit & 1 == 1) {
        match bit {
            1 => values.u32(kind(file)),
            3 | 4 | 20 | 45 => values.u64(size as u64),
            12 => values.u32(2).u64(0).u32(1).opaque(b"GROUP@").u64(0).u32(1).opaque(b"7"),
            19 => values.opaque(&[file]),
            30 | 31 => values.u64(PIECE.into()),
            36 | 37 => values.opaque(b"0"),
            47 | 52 | 53 => values.u64(1).u32(0),
            _ => values.u32(0),
        };
    }
    Ok(Vec::new().u32(2).u64(asked).opaque(&values).clone())
}

fn version_4(script: &mut Script, args: &mut Decoder<'_>) -> Result<Vec<u8>> {
    let _tag = args.opaque(0)?;
    let _minor = args.u32()?;
    let count = args.u32()?;
    let mut body = Vec::new();
    let mut file = b'd';
    let mut done = 0;
    let mut last = 0;
    while last == 0 && done < count {
        let operation = args.u32()?;
        let mut out = Vec::new();
        last = status(script);
        done += 1;
        match operation {
            3 => _ = out.u32(4).u32(4),
            5 => _ = out.u64(script.input.or(1)),
            9 => out = attributes_4(script.size, file, args)?,
            10 => _ = out.opaque(&[file]),
            15 | 22 => file = letter(args)?,
            18 => {
                // The rest of the compound is GETFH and CLOSE.
                out.raw(&[0; 40]).u32(0).u32(3).u32(script.input.pick(&[0, 1]));
                if out.ends_with(&[1]) {
                    out.bool(false);
                }
                out.u32(10).u32(0).opaque(b"n").u32(4).u32(0).raw(&[0; 16]);
                done = count;
            }
            25 => {
                args.fixed(16)?;
                out.bool(false).opaque(&read(script, args)?);
            }
            26 => {
                let (names, is_last) = page(file, args.u64()?);
                let _sizes = args.fixed(16)?;
                out.u64(0);
                for &name in names {
                    let attributes = attributes_4(script.size, name, &mut args.clone())?;
                    out.bool(true).u64(name.into()).opaque(&[name]).raw(&attributes);
                }
                out.bool(false).bool(is_last);
            }
            27 => _ = out.opaque(b"d/f"),
            38 => {
                let _stateid = args.fixed(16)?;
                let offset = args.u64()?;
                let _stability = args.u32()?;
                out = write(script, offset, args.opaque(1 << 20)?);
            }
            42 => _ = out.u64(1).u32(1),
            43 => {
                out.raw(&[1; 16]).u32(1).u32(0).u32(0).u32(1 << 20).u32(1 << 20).u32(1024).u32(8);
                out.u32(script.input.pick(&[8, 1, 2]));
            }
            53 => _ = out.raw(args.fixed(32)?).u32(0),
            58 => _ = args.u32()?,
            _ => {}
        }
        if operation == 15 && file == b'x' {
            last = NOENT;
        }
        body.u32(operation).u32(last).raw(&out);
    }
    Ok(Vec::new().u32(last).opaque(b"").u32(done).raw(&body).clone())
}
