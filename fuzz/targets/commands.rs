//! What only the program reads: perftest's command lines, and the control lines of `pinwise transfer`.

#![no_main]

// The program has no library, so its modules are compiled here.
#[path = "../../crates/pinwise-cli/src/bench"]
mod bench {
    #[expect(dead_code, unused_imports, reason = "no test is run")]
    mod args;

    use std::ffi::OsString;

    use clap::{Args, Command, FromArgMatches};
    use pinwise_bench::{Settings, Test};
    use pinwise_fuzz::{Input, assert_printable};

    use self::args::{Flags, read_like_perftest};

    fn value(input: &mut Input) -> String {
        let number = input.or(8);
        match input.byte() % 8 {
            0..3 => number.to_string(),
            3 => format!("{}", number as i64),
            4 => format!("{number:#x}"),
            5 => format!("{number}{}", input.pick(&["K", "M", "G", "k", ".5", "e9", "ms", "é"])),
            6 => input.pick(&["", "-", "--", "inf", "nan", "RC", "UD", "SW", "HW"]).into(),
            _ => String::from_utf8_lossy(&input.bytes()).into(),
        }
    }

    /// Any words end in settings or in an error, by way of every conversion.
    pub fn command_line(input: &mut Input) {
        let tests = ["write-bw", "read-bw", "send-bw", "atomic-bw", "write-lat", "send-lat"];
        let test: Test = input.pick(&tests).parse().unwrap();
        let command = Flags::augment_args(Command::new("name"));
        let longs = Vec::from_iter(command.get_arguments().filter_map(|it| it.get_long()));
        let mut words = vec![OsString::from("name")];
        while let Some(kind) = input.step(6) {
            let long = input.pick(&longs);
            let word = match kind {
                0 | 1 => format!("--{long}={}", value(input)),
                2 => format!("--{long}"),
                3 => format!("--{}", &long[..usize::from(input.byte()) % long.len()]),
                4 => format!("-{}{}", char::from(input.byte()), value(input)),
                _ => value(input),
            };
            words.push(word.into());
        }
        let Ok((plain, notes)) = read_like_perftest(&words, command.clone()) else { return };
        assert_printable(&notes.concat());
        let parsed = command.try_get_matches_from(plain);
        let Ok(mut flags) = parsed.and_then(|all| Flags::from_arg_matches(&all)) else { return };
        flags.like_perftest = true;
        flags.overlook(test);
        if let Ok(options) = flags.options(test) {
            let _ = Settings::new(test, &options);
        }
    }
}
#[path = "../../crates/pinwise-cli/src/number.rs"]
#[expect(dead_code, reason = "other commands use the rest")]
mod number;
mod output {
    /// Stands in for the program's, so that any name passes.
    pub fn svg_path() -> clap::builder::PathBufValueParser {
        clap::builder::PathBufValueParser::new()
    }
}
#[path = "../../crates/pinwise-cli/src/transfer"]
#[expect(dead_code, reason = "only their reading is fuzzed")]
mod transfer {
    mod cache;
    mod control;

    use std::{
        io::Write,
        net::{Shutdown, TcpListener, TcpStream},
        sync::LazyLock,
    };

    use pinwise_fuzz::{Input, assert_printable, audited, loopback};
    use pinwise_transfer::{Config, Endpoint, Engine};
    use serde_json::json;

    use self::{
        cache::Cache,
        control::{Control, Request},
    };

    static LISTENER: LazyLock<TcpListener> =
        LazyLock::new(|| TcpListener::bind(loopback()).unwrap());

    /// Pages of any shape are refused or stay within the budget, and a server's refusal is plain text.
    pub fn control_lines(input: &mut Input) {
        let [pages, page_bytes, depth] = [4, 100, 2].map(|right| input.or(right));
        let shape = json!({ "pages": pages, "page_bytes": page_bytes, "depth": depth });
        let request = json!({ "lease": { "shape": shape, "op": "write" } });
        let refusal = json!({ "Err": String::from_utf8_lossy(&input.bytes()) });
        let mut lines = format!("{request}\n{refusal}\n").into_bytes();
        input.damage(&mut lines);
        let mut peer = TcpStream::connect(LISTENER.local_addr().unwrap()).unwrap();
        peer.write_all(&lines).unwrap();
        peer.shutdown(Shutdown::Write).unwrap();

        let mut control = Control::new(LISTENER.accept().unwrap().0).unwrap();
        if let Ok(Some(Request::Lease { shape, .. })) = control.receive() {
            audited(4 << 20, |device| {
                let endpoint = Endpoint::from(device);
                let engine = Engine::start(&endpoint, Config::new().listen([loopback()])).unwrap();
                match Cache::new(&engine, &endpoint, None, shape) {
                    Ok(cache) => assert_eq!(cache.transfers().count(), shape.depth as usize),
                    Err(error) => assert!(input.faults > 0, "{error}"),
                }
            });
        }
        if let Err(error) = control.answer() {
            assert_printable(&format!("{error:#}"));
        }
    }
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let input = &mut pinwise_fuzz::Input::new(bytes);
    match input.byte() % 8 {
        0 => transfer::control_lines(input),
        _ => bench::command_line(input),
    }
});
