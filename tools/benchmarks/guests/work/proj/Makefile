CFLAGS = -O2

check: main
	./main

main: main.o sum.o words.o
