# Maximum likelihood estimates of the cases in family_cases.py, written to families.csv.
# In this directory: python family_cases.py DIRECTORY && Rscript families.R DIRECTORY
# The figures are from ordinal 2022.11-16, nnet 7.3-18, pscl 1.5.5, glmmTMB 1.1.5, metafor 3.8-1
# and lme4 1.1-31.
# Scalar parameters are reported on their link scale, where a standard error is meaningful.
suppressMessages({
  library(ordinal); library(nnet); library(pscl); library(glmmTMB); library(metafor); library(lme4)
})
options(digits = 12)
load_table <- function(name) read.csv(file.path(commandArgs(TRUE)[1], paste0(name, ".csv")))

results <- list()
record <- function(case, variable, estimate, se = NA) {
  results[[length(results) + 1]] <<- data.frame(case, variable, estimate, se, row.names = NULL)
}
record_vector <- function(case, name, table) {
  terms <- sub("\\(Intercept\\)|intrcpt", "Intercept", rownames(table))
  record(case, sprintf("%s[%s]", name, terms), table[, 1], table[, 2])
}
record_log_likelihood <- function(case, fit) record(case, "log_likelihood", as.numeric(logLik(fit)))
record_glm <- function(case, fit) {
  record_vector(case, "beta", coef(summary(fit)))
  record_log_likelihood(case, fit)
}
# One row is a scalar parameter, and several are the coefficients of its formula.
record_parameter <- function(case, name, link, table, factor = 1) {
  table <- cbind(table[, 1] * factor, table[, 2] * abs(factor), deparse.level = 0) |>
    `rownames<-`(rownames(table))
  if (nrow(table) > 1) record_vector(case, paste0(name, "_beta"), table)
  else record(case, sprintf("%s(%s)", link, name), table[, 1], table[, 2])
}
record_tmb <- function(case, fit, dispersion, factor = 1) {
  fixed <- summary(fit$sdr, "fixed")
  part <- function(pattern, component) {
    `rownames<-`(fixed[grepl(pattern, rownames(fixed)), , drop = FALSE], names(fixef(fit)[[component]]))
  }
  record_vector(case, "beta", part("^beta$", "cond"))
  record_parameter(case, dispersion, "log", part("^betad", "disp"), factor)
  if (length(fixef(fit)$zi)) record_parameter(case, "zero_probability", "logit", part("^betazi", "zi"))
  if ("psi" %in% rownames(fixed)) record(case, "log(nu)", fixed["psi", 1], fixed["psi", 2])
  record_log_likelihood(case, fit)
}
record_pscl <- function(case, fit, sign) {
  tables <- coef(summary(fit))
  is_theta <- rownames(tables$count) == "Log(theta)"
  record_vector(case, "beta", tables$count[!is_theta, ])
  if (any(is_theta)) record_parameter(case, "alpha", "log", tables$count[is_theta, , drop = FALSE])
  record_parameter(case, "zero_probability", "logit", tables$zero, sign)
  record_log_likelihood(case, fit)
}
record_ordinal <- function(case, fit) {
  table <- coef(summary(fit))
  is_cutpoint <- grepl("|", rownames(table), fixed = TRUE)
  record_vector(case, "beta", table[!is_cutpoint, ])
  record_vector(case, "cutpoints", table[is_cutpoint, ])
}

housing <- transform(load_table("housing"), Sat = ordered(Sat, c("Low", "Medium", "High")))
for (link in c("logit", "probit", "cloglog")) {
  fit <- clm(Sat ~ high_contact + tower, data = housing, weights = Freq, link = link)
  record_ordinal(paste0("ordinal_", link), fit)
  record_log_likelihood(paste0("ordinal_", link), fit)
}
soup <- transform(load_table("soup"), SURENESS = ordered(SURENESS), RESP = factor(RESP))
fit <- clmm(SURENESS ~ test + day + (1 | RESP), data = soup, nAGQ = 10)
record_ordinal("ordinal_groups", fit)
record("ordinal_groups", "log(sd_RESP)", log(fit$ST$RESP[1]), sqrt(tail(diag(vcov(fit)), 1)) /
  ifelse(abs(tail(fit$optRes$par, 1) - fit$ST$RESP[1]) < 1e-9, fit$ST$RESP[1], 1))

fit <- multinom(vote ~ age + Europe + male, load_table("BEPS"), reltol = 1e-14, trace = FALSE)
estimates <- coef(fit)
terms <- sub("(Intercept)", "Intercept", colnames(estimates)[col(estimates)], fixed = TRUE)
record("categorical", sprintf("beta[%s, %s]", terms, rownames(estimates)[row(estimates)]),
       c(estimates), c(summary(fit)$standard.errors))
record_log_likelihood("categorical", fit)

contraception <- load_table("Contraception")
for (link in c("probit", "cloglog", "log", "identity")) {
  record_glm(paste0("bernoulli_", link), glm(use ~ age + urban, binomial(make.link(link)), contraception))
}
for (link in c("probit", "cloglog")) {
  fit <- glmmTMB(cbind(Menarche, Total - Menarche) ~ Age, load_table("menarche"), binomial(link))
  record_vector(paste0("binomial_", link), "beta", coef(summary(fit))$cond)
  record_log_likelihood(paste0("binomial_", link), fit)
}
fit <- glmer(use ~ age + urban + (1 | district), contraception, binomial("probit"), nAGQ = 10)
record_vector("probit_groups", "beta", coef(summary(fit)))

wages <- load_table("CPS1985")
# Before version 1.1.9, the Gaussian dispersion of glmmTMB is the variance and not the sd.
to_log_sd <- if (packageVersion("glmmTMB") < "1.1.9") 0.5 else 1
fit_wages <- function(...) glmmTMB(wage ~ education + female, wages, ...)
record_tmb("gaussian_log", fit_wages(gaussian("log"), start = list(beta = c(1, 0.1, 0))), "sigma", to_log_sd)
record_tmb("gaussian_sigma", fit_wages(dispformula = ~education), "sigma", to_log_sd)
record_tmb("student_t_sigma", fit_wages(t_family(), dispformula = ~education), "sigma")
record_tmb("gamma", fit_wages(Gamma("log")), "shape")
record_tmb("gamma_shape", fit_wages(Gamma("log"), dispformula = ~female), "shape")

schools <- load_table("CASchools")
for (link in c("logit", "probit", "cloglog")) {
  fit <- glmmTMB(share ~ log_income + english, schools, beta_family(link))
  record_tmb(paste0("beta_", link), fit, "precision")
  fit <- glmmTMB(cbind(free_lunches, students - free_lunches) ~ log_income, schools, betabinomial(link))
  record_tmb(paste0("beta_binomial_", link), fit, "precision")
}
fit <- glmmTMB(share ~ log_income + english, schools, beta_family(), dispformula = ~log_income)
record_tmb("beta_precision", fit, "precision")

visits <- load_table("NMES1988")
articles <- load_table("bioChemists")
fit <- glmmTMB(visits ~ chronic + insured, visits, nbinom2(), dispformula = ~insured)
record_tmb("negative_binomial_alpha", fit, "alpha")
record_pscl("zero_inflated_poisson", zeroinfl(art ~ kid5 + ment | 1, articles), 1)
record_pscl("zero_inflated_poisson_exposure", zeroinfl(art ~ kid5 + ment + offset(log(years)) | 1, articles), 1)
record_pscl("zero_inflated_negative_binomial", zeroinfl(visits ~ chronic + insured, visits, dist = "negbin"), 1)
# The zero part of pscl's hurdle is the log odds of a positive count.
record_pscl("hurdle_poisson", hurdle(art ~ kid5 + ment | ment, articles), -1)
record_pscl("hurdle_negative_binomial", hurdle(visits ~ chronic + insured | 1, visits, dist = "negbin"), -1)

women <- load_table("PSID1976")
record_tmb("hurdle_gamma", glmmTMB(wage ~ education, women, ziGamma("log"), ziformula = ~youngkids), "shape")
# The likelihood of a lognormal hurdle is that of a linear model of the logs and of a binomial.
working <- subset(women, wage > 0)
positive <- lm(log(wage) ~ education + experience, working)
zero <- glm(wage == 0 ~ 1, binomial, women)
record_vector("hurdle_lognormal", "beta", coef(summary(positive)))
record("hurdle_lognormal", "log(sigma)", log(mean(resid(positive)^2)) / 2, 1 / sqrt(2 * nrow(working)))
record_parameter("hurdle_lognormal", "zero_probability", "logit", coef(summary(zero)))
record("hurdle_lognormal", "log_likelihood", c(logLik(positive) + logLik(zero)) - sum(log(working$wage)))

trials <- load_table("smoking")
fit <- rma(effect ~ baseline, sei = se, data = trials, method = "FE")
record_vector("meta_common", "beta", as.matrix(coef(summary(fit))))
record_log_likelihood("meta_common", fit)
fit <- rma(effect, sei = se, data = trials, method = "REML")
record_vector("meta_random", "beta", as.matrix(coef(summary(fit))))

results <- do.call(rbind, results)
results[3:4] <- lapply(results[3:4], signif, 10)
write.csv(results, "families.csv", row.names = FALSE, na = "")
