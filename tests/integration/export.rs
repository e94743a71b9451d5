//! `export`.

use std::fs;

use llama_parity::fault::Cause;
use strum::VariantArray;

use crate::common::TestDirectory;

#[test]
fn edited_file_is_overwritten_only_with_force() {
    let directory = TestDirectory::new();
    directory.run_checked("export c -o include");
    directory.run_checked("export c -o include");
    directory.write_file("include/parity.h", "edited");
    directory.assert_error("export c -o include", "--force");
    assert_eq!(directory.read_text("include/parity.h"), "edited");
    directory.run_checked("export c -o include --force");
    assert_eq!(directory.read_bytes("include/parity.h"), fs::read("parity/c/parity.h").unwrap());
}

#[test]
fn committed_schemas_match_the_generated_ones() {
    let directory = TestDirectory::new();
    directory.run_checked("export schemas");
    for name in ["trace.schema.json", "report.schema.json"] {
        let committed = fs::read_to_string(format!("parity/schemas/{name}")).unwrap();
        assert!(
            directory.read_text(name) == committed,
            "{name} is out of date; run: llama-parity export schemas -o parity/schemas --force"
        );
    }
}

/// Cause ids are derived from Rust names, so this detects a rename that would change the reports.
#[test]
fn every_cause_id_in_the_schema_is_documented() {
    let page = fs::read_to_string("docs/causes.md").unwrap();
    for cause in Cause::VARIANTS {
        assert!(page.contains(&format!("| `{cause}` |")), "docs/causes.md has no row for {cause}");
    }
}
