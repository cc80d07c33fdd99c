use pinwise_rpc::{Decoder, Encode};

use super::{DIRECTORY, FILE, Outcome, Results, State, handle, index, tree::File};

pub(super) fn serve(state: &mut State, procedure: u32, args: &mut Decoder<'_>) -> Results {
    let mut results = Results::default();
    if procedure != 0
        && let Err(status) = run(state, procedure, args, &mut results)
    {
        results = Results::default();
        results.head.u32(status).bool(false).bool(false);
    }
    results
}

fn attributes<'a>(out: &'a mut Vec<u8>, state: &State, index: usize) -> &'a mut Vec<u8> {
    let File { kind, mode, owner, group, extra_links, changes, .. } = &state.tree.0[index];
    out.u32(*kind).u32(*mode).u32(1 + extra_links).u32(owner.parse().unwrap_or(0)).u32(*group);
    out.u64(state.tree.0[index].size()).u64(4096).u64(0).u64(0).u64(index as u64);
    let [accessed, modified, changed] = state.tree.0[index].times();
    out.u32(accessed.0 as u32).u32(accessed.1).u32(modified.0 as u32).u32(modified.1);
    out.u32(changed.0 as u32).u32(changed.1 + changes)
}

fn perhaps_attributes<'a>(out: &'a mut Vec<u8>, state: &State, index: usize) -> &'a mut Vec<u8> {
    if state.terse { out.bool(false) } else { attributes(out.bool(true), state, index) }
}

/// The mode, owner and group of an `sattr3`.
fn settings(args: &mut Decoder<'_>) -> [Option<u32>; 3] {
    [(); 3].map(|()| args.bool().unwrap().then(|| args.u32().unwrap()))
}

/// The rest of an `sattr3`.
fn times(args: &mut Decoder<'_>) -> [Option<(u64, u32)>; 2] {
    assert!(!args.bool().unwrap(), "no size is set");
    [(); 2].map(|()| {
        (args.u32().unwrap() == 2).then(|| (args.u32().unwrap().into(), args.u32().unwrap()))
    })
}

fn run(
    state: &mut State,
    number: u32,
    args: &mut Decoder<'_>,
    results: &mut Results,
) -> Outcome<()> {
    let file = index(args);
    let out = results.head.u32(0);
    let no_change = [0; 8];
    match number {
        1 => {
            state.begin("GETATTR")?;
            attributes(out, state, file);
        }
        2 => {
            state.begin("SETATTR")?;
            let [mode, owner, group] = settings(args);
            let file = &mut state.tree.0[file];
            if let [Some(accessed), Some(modified)] = times(args) {
                file.set_times(accessed, modified);
            }
            file.mode = mode.unwrap_or(file.mode);
            file.group = group.unwrap_or(file.group);
            owner.inspect(|owner| file.owner = owner.to_string());
            out.fixed(&no_change);
        }
        3 => {
            state.begin("LOOKUP")?;
            let found = state.tree.lookup(file, args.opaque(1024).unwrap())?;
            perhaps_attributes(out.opaque(&handle(found)), state, found).bool(false);
        }
        4 => {
            out.bool(false).u32(if state.tree.0[file].protected { 0 } else { 4 });
        }
        5 => {
            out.bool(false).opaque(&state.tree.0[file].data);
        }
        6 => {
            state.begin("READ")?;
            let offset = args.u64().unwrap();
            let count = args.u32().unwrap();
            assert!(count <= state.largest);
            let (data, eof) = state.tree.read(file, offset, state.short.min(count as usize));
            perhaps_attributes(out, state, file).u32(data.len() as u32).bool(eof);
            results.data = Some(data);
        }
        7 => {
            state.begin("WRITE")?;
            let offset = args.u64().unwrap();
            let count = args.u32().unwrap();
            let how = args.u32().unwrap();
            let data = args.opaque(state.largest as usize).unwrap();
            assert_eq!(data.len(), count as usize);
            let data = &data[..state.short.min(data.len())];
            state.tree.write(file, offset, data, how != 0);
            out.fixed(&no_change).u32(data.len() as u32).u32(how).u64(state.verifier);
        }
        8 | 9 => {
            state.begin(if number == 8 { "CREATE" } else { "MKDIR" })?;
            let name = args.opaque(1024).unwrap();
            assert!(number == 9 || args.u32().unwrap() == 1, "a create is guarded");
            let kind = if number == 8 { FILE } else { DIRECTORY };
            let made = state.tree.create(file, name, kind, settings(args)[0].unwrap())?;
            if state.terse {
                out.bool(false)
            } else {
                out.bool(true).opaque(&handle(made))
            };
            out.bool(false).fixed(&no_change);
        }
        10 => {
            state.begin("SYMLINK")?;
            let name = args.opaque(1024).unwrap();
            settings(args);
            times(args);
            state.tree.link(file, name, args.opaque(4096).unwrap())?;
            out.bool(false).bool(false).fixed(&no_change);
        }
        12 | 13 => {
            state.begin("REMOVE")?;
            let name = args.opaque(1024).unwrap();
            assert_eq!(
                state.tree.0[state.tree.lookup(file, name)?].kind == DIRECTORY,
                number == 13
            );
            state.tree.remove(file, name)?;
            out.fixed(&no_change);
        }
        14 => {
            state.begin("RENAME")?;
            let from = (file, args.opaque(1024).unwrap());
            state.tree.rename(from, (index(args), args.opaque(1024).unwrap()))?;
            out.fixed(&no_change).fixed(&no_change);
        }
        17 if state.terse => return Err(10004),
        16 | 17 => {
            state.begin("READDIR")?;
            let (entries, eof) = state.tree.page(file, args.u64().unwrap());
            out.bool(false).u64(0);
            for (cookie, name, index) in entries {
                out.bool(true).u64(0).opaque(name).u64(if state.circular { 1 } else { cookie });
                if number == 17 {
                    perhaps_attributes(out, state, index).bool(true).opaque(&handle(index));
                }
            }
            out.bool(false).bool(eof);
        }
        19 => {
            out.bool(false);
            out.fixed(&state.largest.to_be_bytes().repeat(7));
            out.u64(u64::MAX).u64(0).u32(0);
        }
        21 => {
            state.begin("COMMIT")?;
            state.tree.commit(file);
            out.fixed(&no_change).u64(state.verifier);
        }
        _ => panic!("procedure {number}"),
    }
    Ok(())
}
