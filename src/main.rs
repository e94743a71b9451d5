fn main() -> std::process::ExitCode {
    llama_parity::cli::main()
}
