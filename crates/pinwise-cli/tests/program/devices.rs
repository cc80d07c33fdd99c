use crate::harness::pinwise;

#[test]
fn soft_is_always_listed() {
    let table = pinwise("devices").succeeds();
    for words in ["soft: iWARP", "port 1: active", "optional crc", "queue pairs"] {
        assert!(table.contains(words), "no {words:?} in {table}");
    }
    let soft = &pinwise("devices --device soft --json").json()["devices"][0];
    assert_eq!(soft["name"], "soft");
    assert_eq!(soft["ports"][0]["state"], "active");
    assert!(soft["features"].as_array().unwrap().contains(&"atomics".into()));
    assert!(soft["limits"]["queue_pairs"].as_u64().unwrap() >= 4096);
}

#[test]
fn an_unknown_device_is_named_with_the_known_ones() {
    for command in ["devices", "bench write-bw --local"] {
        pinwise(&format!("{command} -d mlx9_9")).fails(&["\"mlx9_9\"", "help: ", "soft"]);
    }
}
