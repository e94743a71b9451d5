# Copy this file to .github/workflows/parity.yml, and set the repository variable LLAMA_PARITY_GIT to the git URL of
# llama-parity. Your parity.toml names your engine as a candidate, such as cmd:./build/my-engine.
name: parity
on: [push, pull_request]
permissions:
  contents: read

jobs:
  parity:
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        shard: [1, 2]
    steps:
      - uses: actions/checkout@v6
      - uses: actions/cache@v5
        with:
          path: |
            ~/parity
            ~/.cache/huggingface
          key: parity-${{ runner.os }}-${{ hashFiles('parity.toml') }}
      - name: Install llama-parity
        env:
          SOURCE: ${{ vars.LLAMA_PARITY_GIT }}
        run: |
          sudo apt-get update && sudo apt-get install -y cmake libclang-dev
          rustup toolchain install 1.100 --profile minimal
          cargo +1.100 install --locked --git "$SOURCE" --root ~/parity llama-parity
      - name: Build your engine
        run: make
      - name: Run the suite
        run: ~/parity/bin/llama-parity suite --shard ${{ matrix.shard }}/2 --markdown "$GITHUB_STEP_SUMMARY" --junit parity.xml
      - uses: actions/upload-artifact@v6
        if: ${{ !cancelled() }}
        with:
          name: parity-${{ matrix.shard }}
          path: parity.xml
