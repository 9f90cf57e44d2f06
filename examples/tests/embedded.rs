//! `orders-embedded`, as `make run` starts it.

use std::process::Command;

use tempfile::TempDir;

const SAMPLE: &str = include_str!("../orders.jsonl");

fn run(folder: &TempDir, file: impl AsRef<[u8]>) -> Result<String, String> {
    std::fs::write(folder.path().join("in.jsonl"), file).unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_orders-embedded"));
    let output = command.arg("in.jsonl").current_dir(folder).output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    if output.status.success() { Ok(text(output.stdout)) } else { Err(text(output.stderr)) }
}

fn run_fresh(file: impl AsRef<[u8]>) -> Result<String, String> {
    run(&TempDir::new().unwrap(), file)
}

#[test]
fn the_sample_is_applied_once_and_a_second_run_applies_nothing() {
    let folder = TempDir::new().unwrap();
    let first = run(&folder, SAMPLE).unwrap();
    assert!(first.starts_with("applied 4, skipped 2 as duplicates, parked 2\n"), "{first}");
    assert!(first.contains("line 5: undecodable") && first.contains("line 7: rejected"), "{first}");
    let second = run(&folder, SAMPLE).unwrap();
    assert!(second.starts_with("applied 0, skipped 6 as duplicates, parked 2\n"), "{second}");
}

#[test]
fn a_file_gives_one_result_however_it_was_saved() {
    let clean = run_fresh(SAMPLE);
    for saved in [
        format!("\u{feff}{SAMPLE}"),
        SAMPLE.replace('\n', "\r\n"),
        SAMPLE.replace('\n', "\r"),
        format!("{SAMPLE}\n \n"),
        SAMPLE.trim_end().to_owned(),
    ] {
        assert_eq!(run_fresh(saved), clean);
    }
    let utf16: Vec<_> =
        format!("\u{feff}{SAMPLE}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert!(run_fresh(utf16).unwrap_err().contains("save it as UTF-8"));
}

#[test]
fn a_file_of_bad_lines_is_parked_whole_and_prints_no_control_characters() {
    let line = r#"{"messageId": 1, "orderId": "o", "productId": "\u001b[2J", "quantity": 1}"#;
    let output = run_fresh(format!("{line}\n").repeat(300)).unwrap();
    assert!(output.starts_with("applied 0, skipped 0 as duplicates, parked 300\n"));
    assert!(!output.contains('\u{1b}'));
}
