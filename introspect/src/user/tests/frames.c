/* Functions whose frames differ in the ways that compilers make and remove them. */

#include <stdarg.h>

int other(void *, ...);
double real(double);
int rand(void);

int leaf(int a, int b) { return a * b + a / 3; }

int tail(int a) { return other(0, other(0, a)); }

int early(int *a) { return a ? other(a) + *a : 0; }

int large(int a) { char room[1000]; return other(room, a) + room[a]; }

int growing(int a) { char room[a]; return other(room) + room[1]; }

double floating(double a, double b) { return real(a) * b + real(b) * a; }

int varying(int a, ...) {
    va_list rest;
    va_start(rest, a);
    return other(&rest) + a;
}

int choosing(int a, int b) {
    switch (a) {
    case 1: return other(0, b) + 1;
    case 2: return other(&b) * 3;
    case 3: return b;
    case 4: return other(0, 1, 2, 3, 4, 5, 6, 7) - b;
    case 5: return rand() + b;
    default: return 9;
    }
}

int looping(int a) {
    int sum = 0;
    while (a-- > 0)
        sum += other(0, sum);
    return sum;
}
