use std::collections::HashMap;

use pinwise_rpc::{Decoder, Encode};

use super::{DIRECTORY, FILE, LINK, Outcome, Results, State, acl, handle, index, tree::File};

const SEQUENCE: u32 = 53;
const CHANGE_INFO: [u8; 20] = [0; 20];

/// A slot's latest sequence number, and the reply that was to be kept.
type Slot = (u32, Option<Results>);

#[derive(Default)]
pub(crate) struct Sessions {
    pub made: u64,
    pub live: HashMap<Vec<u8>, Vec<Slot>>,
    pub open_files: usize,
    /// The latest client has sent RECLAIM_COMPLETE.
    has_reclaimed: bool,
}

impl Sessions {
    pub(crate) fn forget(&mut self) {
        self.live.clear();
    }
}

fn compound(status: u32, count: u32, body: Results) -> Results {
    let mut head = Vec::new();
    head.u32(status).opaque(b"").u32(count).fixed(&body.head);
    Results { head, ..body }
}

pub(super) fn serve(state: &mut State, args: &mut Decoder<'_>) -> Results {
    let _tag = args.opaque(0).unwrap();
    let _minor = args.u32().unwrap();
    let count = args.u32().unwrap();
    assert!(count <= state.operations, "a session allows no more operations");
    let mut body = Results::default();
    let mut files = [0; 2];
    let mut keep = None;
    let mut status = 0;
    let mut done = 0;
    while status == 0 && done < count {
        let operation = args.u32().unwrap();
        let mut results = Results::default();
        let outcome = if operation == SEQUENCE {
            let id = args.fixed(16).unwrap().to_vec();
            let sequence = args.u32().unwrap();
            let slot = args.u32().unwrap();
            let highest = args.u32().unwrap();
            keep = args.bool().unwrap().then(|| (id.clone(), slot as usize));
            results.head.fixed(&id).u32(sequence).u32(slot).u32(highest).u32(highest).u32(0);
            match state.sessions.live.get_mut(&id).map(|slots| &mut slots[slot as usize]) {
                None => Err(10052),
                Some((latest, Some(kept))) if *latest == sequence => return kept.clone(),
                Some((latest, None)) if *latest == sequence => Err(10068),
                Some(slot) => {
                    assert_eq!(sequence, slot.0 + 1, "a slot's calls are numbered in turn");
                    *slot = (sequence, None);
                    Ok(())
                }
            }
        } else {
            run(state, operation, &mut files, args, &mut results)
        };
        status = outcome.err().unwrap_or(0);
        done += 1;
        let out = if body.data.is_some() { &mut body.tail } else { &mut body.head };
        out.u32(operation).u32(status).fixed(if status == 0 { &results.head } else { &[] });
        body.data = body.data.or(results.data);
    }
    let reply = compound(status, done, body);
    if let Some((id, slot)) = keep
        && let Some(slots) = state.sessions.live.get_mut(&id)
    {
        slots[slot].1 = Some(reply.clone());
    }
    reply
}

fn bitmap(args: &mut Decoder<'_>) -> u64 {
    assert_eq!(args.u32().unwrap(), 2);
    args.u64().unwrap().rotate_left(32)
}

fn attributes(out: &mut Vec<u8>, state: &State, index: usize, mut asked: u64) {
    if !state.has_acls {
        asked &= !(1 << 12);
    }
    let File { kind, mode, owner, group, extra_links, changes, .. } = &state.tree.0[index];
    let [accessed, modified, changed] = state.tree.0[index].times();
    let mut values = Vec::new();
    for bit in (0..64).filter(|bit| asked >> bit & 1 == 1) {
        match bit {
            1 => values.u32(*kind),
            3 => values.u64((*changes).into()),
            4 => values.u64(state.tree.0[index].size()),
            11 => values.u32(if state.terse { 13 } else { 0 }),
            12 => values.raw(&acl::emit_4(&state.tree.0[index])),
            19 => values.opaque(&handle(index)),
            20 => values.u64(index as u64),
            30 | 31 => values.u64(state.largest.into()),
            33 => values.u32(*mode),
            35 => values.u32(1 + extra_links),
            36 => values.opaque(owner.as_bytes()),
            37 => values.opaque(group.to_string().as_bytes()),
            45 => values.u64(4096),
            47 => values.u64(accessed.0).u32(accessed.1),
            52 => values.u64(changed.0).u32(changed.1),
            53 => values.u64(modified.0).u32(modified.1),
            _ => panic!("attribute {bit}"),
        };
    }
    out.u32(2).u64(asked.rotate_left(32)).opaque(&values);
}

/// The last attribute of a `fattr4`, and the values.
fn setting<'a>(args: &mut Decoder<'a>) -> (u32, Decoder<'a>) {
    (bitmap(args).ilog2(), Decoder::new(args.opaque(32 << 10).unwrap()))
}

fn run(
    state: &mut State,
    operation: u32,
    [file, saved]: &mut [usize; 2],
    args: &mut Decoder<'_>,
    results: &mut Results,
) -> Outcome<()> {
    let out = &mut results.head;
    match operation {
        3 => {
            out.u32(4).u32(if state.tree.0[*file].protected { 0 } else { 4 });
        }
        4 => {
            state.sessions.open_files -= 1;
            out.fixed(&args.fixed(20).unwrap()[4..]);
        }
        5 => {
            state.begin("COMMIT")?;
            state.tree.commit(*file);
            out.u64(state.verifier);
        }
        6 => {
            if args.u32().unwrap() == DIRECTORY {
                state.begin("MKDIR")?;
                let name = args.opaque(1024).unwrap();
                state.tree.create(*file, name, DIRECTORY, setting(args).1.u32().unwrap())?;
            } else {
                state.begin("SYMLINK")?;
                let target = args.opaque(4096).unwrap();
                state.tree.link(*file, args.opaque(1024).unwrap(), target)?;
            }
            out.fixed(&CHANGE_INFO).u32(0);
        }
        9 => {
            state.begin("GETATTR")?;
            attributes(out, state, *file, bitmap(args));
        }
        10 => {
            out.opaque(&handle(*file));
        }
        13 => {
            state.begin("LOCKT")?;
            assert_eq!(args.fixed(20).unwrap(), &**Vec::new().u32(2).u64(0).u64(u64::MAX));
            let _client = args.u64().unwrap();
            let _owner = args.opaque(1024).unwrap();
        }
        15 => {
            state.begin("LOOKUP")?;
            match state.tree.0[*file].kind {
                LINK => return Err(10029),
                FILE => return Err(20),
                _ => {}
            }
            *file = state.tree.lookup(*file, args.opaque(1024).unwrap())?;
        }
        18 => {
            assert!(state.sessions.has_reclaimed, "RECLAIM_COMPLETE comes before any OPEN");
            state.begin("CREATE")?;
            let _share = args.fixed(20).unwrap();
            let _owner = args.opaque(1024).unwrap();
            assert_eq!(args.u64().unwrap(), 1 << 32 | 1, "a create is guarded");
            let mode = setting(args).1.u32().unwrap();
            let _claim = args.u32().unwrap();
            *file = state.tree.create(*file, args.opaque(1024).unwrap(), FILE, mode)?;
            state.sessions.open_files += 1;
            out.fixed(&[7; 16]).fixed(&CHANGE_INFO).u32(0).u32(0).u32(3).u32(1).bool(false);
        }
        22 => *file = index(args),
        24 => *file = 0,
        25 => {
            state.begin("READ")?;
            let _stateid = args.fixed(16).unwrap();
            let offset = args.u64().unwrap();
            let count = args.u32().unwrap();
            assert!(count <= state.largest);
            let (data, eof) = state.tree.read(*file, offset, state.short.min(count as usize));
            out.bool(eof);
            results.data = Some(data);
        }
        26 => {
            state.begin("READDIR")?;
            let (entries, eof) = state.tree.page(*file, args.u64().unwrap());
            let _sizes = args.fixed(16).unwrap();
            let asked = bitmap(args);
            out.u64(0);
            for (cookie, name, index) in entries {
                out.bool(true).u64(if state.circular { 1 } else { cookie }).opaque(name);
                attributes(out, state, index, if state.terse { 1 << 11 } else { asked });
            }
            out.bool(false).bool(eof);
        }
        27 => {
            out.opaque(&state.tree.0[*file].data);
        }
        28 => {
            state.begin("REMOVE")?;
            state.tree.remove(*file, args.opaque(1024).unwrap())?;
            out.fixed(&CHANGE_INFO);
        }
        29 => {
            state.begin("RENAME")?;
            let from = (*saved, args.opaque(1024).unwrap());
            state.tree.rename(from, (*file, args.opaque(1024).unwrap()))?;
            out.fixed(&CHANGE_INFO).fixed(&CHANGE_INFO);
        }
        31 => *file = *saved,
        32 => *saved = *file,
        34 => {
            let _stateid = args.fixed(16).unwrap();
            let setting = setting(args);
            state.begin(if setting.0 == 12 { "SETACL" } else { "SETATTR" })?;
            let file = &mut state.tree.0[*file];
            match setting {
                (12, mut value) => acl::set_4(file, &mut value),
                (37, mut group) => file.group = acl::number(group.opaque(1024).unwrap()),
                (33, mut mode) => file.mode = mode.u32().unwrap(),
                (54, mut values) => {
                    let [accessed, modified] = [(); 2].map(|()| {
                        assert_eq!(values.u32().unwrap(), 1, "a time is the client's");
                        (values.u64().unwrap(), values.u32().unwrap())
                    });
                    file.set_times(accessed, modified);
                }
                (_, mut owner) => {
                    file.owner = String::from_utf8_lossy(owner.opaque(1024).unwrap()).into()
                }
            }
            out.u32(0);
        }
        37 => {
            let (bit, mut size) = setting(args);
            assert_eq!(bit, 4);
            if size.u64().unwrap() != state.tree.0[*file].data.len() as u64 {
                return Err(10027);
            }
        }
        38 => {
            state.begin("WRITE")?;
            let _stateid = args.fixed(16).unwrap();
            let offset = args.u64().unwrap();
            let how = args.u32().unwrap();
            let data = args.opaque(state.largest as usize).unwrap();
            let data = &data[..state.short.min(data.len())];
            state.tree.write(*file, offset, data, how != 0);
            out.u32(data.len() as u32).u32(how).u64(state.verifier);
        }
        42 => {
            state.begin("EXCHANGE_ID")?;
            state.sessions.has_reclaimed = false;
            out.u64(1).u32(1).u32(0).u32(0).u64(0).opaque(b"mock").opaque(b"").u32(0);
        }
        43 => {
            state.begin("CREATE_SESSION")?;
            state.sessions.made += 1;
            let id = u128::from(state.sessions.made).to_be_bytes();
            state.sessions.live.insert(id.to_vec(), vec![(0, None); state.slots as usize]);
            out.fixed(&id).u32(1).u32(0);
            for _channel in 0..2 {
                out.u32(0)
                    .u32(2 << 20)
                    .u32(2 << 20)
                    .u32(1024)
                    .u32(state.operations)
                    .u32(state.slots)
                    .u32(0);
            }
        }
        44 => {
            state.sessions.live.remove(args.fixed(16).unwrap()).ok_or(10052u32)?;
        }
        57 => state.begin("DESTROY_CLIENTID")?,
        58 => {
            let _one_file_system = args.bool().unwrap();
            state.begin("RECLAIM_COMPLETE")?;
            if std::mem::replace(&mut state.sessions.has_reclaimed, true) {
                return Err(10054);
            }
        }
        _ => panic!("operation {operation}"),
    }
    Ok(())
}
