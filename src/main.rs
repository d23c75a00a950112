fn main() -> std::process::ExitCode {
    submeter::run()
}
