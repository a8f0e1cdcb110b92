// Uses up most of the static thread-local storage that glibc keeps for dlopen.
static __thread char ballast[1280] __attribute__((tls_model("initial-exec")));

int neighbour_work(void) { return ballast[0] = 1; }
