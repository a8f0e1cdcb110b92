version: "2"
run:
  build-tags: [rxe, nccl, netns, nogpu, nogpu_rxe, nogpu_releases, nogpu_torch, parity, python, tools]
linters:
  default: standard
  enable: [errorlint, misspell, nolintlint, unconvert]
  exclusions:
    presets: [std-error-handling]
formatters:
  enable: [gofmt]
