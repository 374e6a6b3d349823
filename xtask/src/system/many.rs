use super::Test;

pub fn tests() -> Vec<Test> {
    Vec::new()
}
