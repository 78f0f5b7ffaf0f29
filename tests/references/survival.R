# Reference estimates for tests/families/test_survival_references.py.
# Run in this directory: Rscript survival.R. The figures are from R's survival 3.5-3.
# Scale parameters are reported as logarithms, whose standard errors are meaningful.
library(survival)

results <- list()
record <- function(case, variable, estimate, se) {
  results[[length(results) + 1]] <<- data.frame(case, variable, estimate, se, row.names = NULL)
}
record_coefficients <- function(case, fit, terms) {
  label <- sub("(Intercept)", "Intercept", terms, fixed = TRUE)
  se <- setNames(sqrt(diag(vcov(fit)))[seq_along(coef(fit))], names(coef(fit)))
  record(case, sprintf("beta[%s]", label), coef(fit)[terms], se[terms])
}
record_survreg <- function(case, fit) {
  record_coefficients(case, fit, names(coef(fit)))
  if (fit$dist == "exponential") return(invisible())
  se <- sqrt(tail(diag(vcov(fit)), 1))
  if (fit$dist == "weibull") record(case, "log(shape)", -log(fit$scale), se)
  else record(case, "log(sigma)", log(fit$scale), se)
}
# The mean and sd under flat priors, on a grid, where survreg has no such model or a skewed
# likelihood sets the mean apart from the maximum.
record_posterior <- function(case, variables, start, log_likelihood) {
  objective <- function(p) -suppressWarnings(log_likelihood(p))
  fit <- optim(start, objective, method = "BFGS", hessian = TRUE,
               control = list(reltol = 1e-14, maxit = 1000))
  stopifnot(fit$convergence == 0)
  offsets <- as.matrix(expand.grid(rep(list(seq(-8, 8, 0.5)), length(start))))
  points <- sweep(offsets %*% chol(solve(fit$hessian)), 2, fit$par, "+")
  moments <- cov.wt(points, exp(fit$value - apply(points, 1, objective)), method = "ML")
  record(case, variables, moments$center, sqrt(diag(moments$cov)))
}

deaths <- transform(subset(colon, etype == 2), combined = as.numeric(rx == "Lev+5FU"))
deaths <- transform(deaths,
  # The interval between yearly visits, and the time rounded up to whole years.
  lower = ifelse(status == 1, 365 * ceiling(time / 365) - 365, time),
  upper = ifelse(status == 1, 365 * ceiling(time / 365), Inf),
  years = ceiling(time / 365),
  copies = id %% 3 + 1
)
visits <- with(deaths, Surv(ifelse(lower == 0, NA, lower), ifelse(status == 1, upper, NA),
                            type = "interval2"))

# Right censoring, with a status coded 1/2, and interval censoring.
record_coefficients("cox", coxph(Surv(time, status) ~ age + sex, cancer), c("age", "sex"))
for (dist in c("weibull", "exponential", "lognormal")) {
  record_survreg(dist, survreg(Surv(time, status) ~ age + sex, cancer, dist = dist))
  record_survreg(paste0(dist, "_interval"), survreg(visits ~ combined + node4, deaths, dist = dist))
}

endpoint <- Surv(time, status) ~ combined + age + node4
record_coefficients("cox_colon", coxph(endpoint, deaths), c("combined", "age", "node4"))
record_survreg("weibull_colon", survreg(endpoint, deaths))

# With yearly intervals, proportional hazards are a complementary log-log model of person-years.
person_years <- survSplit(Surv(years, status) ~ ., deaths, cut = 1:9, episode = "year")
person_years <- subset(person_years, status == 1 | time >= 365 * year)
record_coefficients("cox_interval", glm(status ~ factor(year) + combined + node4,
                                        binomial("cloglog"), person_years), c("combined", "node4"))
record_coefficients("cox_ties", coxph(Surv(years, status) ~ combined + node4, deaths),
                    c("combined", "node4"))
record_coefficients("cox_weights", coxph(Surv(time, status) ~ combined + node4, deaths,
                                         weights = copies, robust = FALSE), c("combined", "node4"))

# Left and right censoring only: each turbine wheel was inspected once.
wheels <- with(turbine, data.frame(
  lower = c(rep(NA, length(hours)), hours), upper = c(hours, rep(NA, length(hours))),
  count = c(failed, inspected - failed)
))
record_posterior("weibull_current_status", c("beta[Intercept]", "log(shape)"), c(4, 1),
  function(p) with(wheels, {
    failure <- pweibull(pmax(lower, upper, na.rm = TRUE), exp(p[2]), exp(p[1]))
    sum(count * log(ifelse(is.na(lower), failure, 1 - failure)))
  }))

# Delayed entry.
record_coefficients("cox_entry", coxph(Surv(start, stop, event) ~ age + surgery + transplant,
                                       transform(heart, transplant = as.numeric(transplant == 1))),
                    c("age", "surgery", "transplant"))
residents <- transform(subset(boot::channing, exit > entry), male = as.numeric(sex == "Male"))
record_coefficients("cox_age_scale", coxph(Surv(entry, exit, cens) ~ male, residents), "male")
record_posterior("weibull_entry", c("beta[Intercept]", "beta[male]", "log(shape)"), c(7, 0, 2),
  function(p) with(residents, {
    scale <- exp(p[1] + p[2] * male)
    log_survival <- function(t) pweibull(t, exp(p[3]), scale, lower.tail = FALSE, log.p = TRUE)
    sum(ifelse(cens == 1, dweibull(exit, exp(p[3]), scale, log = TRUE), log_survival(exit)) -
          log_survival(entry))
  }))

# Strata. A parametric stratum has its own intercept and its own shape.
record_coefficients("cox_strata", coxph(Surv(time, status) ~ trt + karno + strata(celltype),
                                        veteran), c("trt", "karno"))
record_coefficients("weibull_strata", survreg(Surv(time, status) ~ hormon + nodes + factor(grade) +
                                                strata(grade), transform(gbsg, time = rfstime)),
                    c("hormon", "nodes"))

# A Gaussian frailty for each institution.
record_coefficients("cox_frailty", coxph(Surv(time, status) ~ age + sex +
                                           frailty(inst, dist = "gaussian"), cancer), c("age", "sex"))

# With two eyes for each patient, coxph's Laplace approximation understates the frailty. The
# reference is a piecewise exponential model under adaptive quadrature.
periods <- survSplit(Surv(time, status) ~ ., diabetic, cut = c(2, 5, 10, 15, 25, 40), episode = "k")
pairs <- lme4::glmer(status ~ trt + factor(k) + offset(log(time - tstart)) + (1 | id), periods,
                     poisson, nAGQ = 15, control = lme4::glmerControl("bobyqa"))
record("cox_paired_frailty", "beta[trt]", lme4::fixef(pairs)["trt"], sqrt(vcov(pairs)["trt", "trt"]))

# A limit of detection at a bilirubin of 0.8 mg/dl, below which a third of the patients lie.
detected <- pbc$bili > 0.8
record_survreg("lognormal_limit", survreg(Surv(pmax(bili, 0.8), detected, type = "left") ~ albumin,
                                          pbc, dist = "lognormal"))
record_survreg("gaussian_limit", survreg(Surv(pmax(albumin, 3.3), albumin > 3.3, type = "left") ~
                                           bili, pbc, dist = "gaussian"))
# A limit that hides all but the highest few per cent of the values.
record_survreg("gaussian_high_limit", survreg(Surv(pmax(kappa, 3), kappa > 3, type = "left") ~ age,
                                              flchain, dist = "gaussian"))
record_survreg("student_t_limit", survreg(Surv(pmax(albumin, 3.3), albumin > 3.3, type = "left") ~
                                            bili, pbc, dist = "t", parms = 4))
record_posterior("gamma_limit", c("beta[Intercept]", "beta[albumin]", "log(shape)"), c(3, -0.5, 0),
  function(p) with(pbc, {
    rate <- exp(p[3] - p[1] - p[2] * albumin)
    sum(ifelse(detected, dgamma(bili, exp(p[3]), rate, log = TRUE),
               pgamma(0.8, exp(p[3]), rate, log.p = TRUE)))
  }))

# Kaplan-Meier estimates of the effect of hormone therapy at five years.
curves <- survfit(Surv(rfstime, status) ~ hormon, gbsg)
means <- summary(curves, rmean = 1825)$table
record("kaplan_meier", "rmst_difference", diff(means[, "rmean"]), sqrt(sum(means[, "se(rmean)"]^2)))
at_horizon <- summary(curves, times = 1825)
record("kaplan_meier", "survival_difference", diff(at_horizon$surv), sqrt(sum(at_horizon$std.err^2)))
pooled <- summary(survfit(Surv(rfstime, status) ~ 1, gbsg), times = c(365, 730, 1095, 1825))
record("kaplan_meier", sprintf("survival[%d]", pooled$time), pooled$surv, pooled$std.err)

results <- do.call(rbind, results)
results[c("estimate", "se")] <- signif(results[c("estimate", "se")], 7)
write.csv(results, "survival.csv", row.names = FALSE, quote = FALSE)
