// Makes the process pass for a release of NCCL.
int ncclGetVersion(int *version) {
  *version = RELEASE;
  return 0;
}
