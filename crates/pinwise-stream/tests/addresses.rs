//! Addresses that are given as text.

use pinwise::ErrorKind;
use pinwise_stream::{Listener, Stream, StreamConfig};
use pinwise_testing::PATIENCE;

fn config() -> StreamConfig {
    StreamConfig::new().timeout(PATIENCE)
}

#[tokio::test]
async fn a_name_is_looked_up_and_a_short_form_of_an_address_is_refused() {
    let device = pinwise_testing::soft();
    let listener = Listener::bind(&device, "127.0.0.1:0", config()).await.unwrap();
    let port = listener.local_addr().port();
    let refused = Stream::connect(&device, format!("127.1:{port}"), config()).await.unwrap_err();
    assert_eq!(refused.kind(), ErrorKind::InvalidInput);
    Stream::connect(&device, ("localhost", port), config()).await.unwrap();
}
